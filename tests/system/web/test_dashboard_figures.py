"""The dashboard's figures, charts and lists, against the commands."""

import csv
import json
import time
from collections import Counter
from datetime import datetime
from urllib.parse import parse_qs
from zoneinfo import ZoneInfo

from msgspec import msgpack
from playwright.sync_api import expect

from tests.support.browser import (
    card,
    expect_figures,
    expect_jobs,
    follow,
    press,
    see,
    sign_in,
    tile,
    visit,
)
from tests.support.shell import HOST
from torsion.model.changes import Changes
from torsion.protocol.api_types import Sample
from torsion.store.location import PostgresLocation, opened


def test_figures_agree_with_qstat_usage_and_their_lists_across_a_restart(cluster, web, page):
    cluster.run("torsion", "wait", cluster.qsub("true"), cluster.qsub("exit 3"))
    held = cluster.qsub("true", "-h")
    running, _ = cluster.start_gated()
    dependant = cluster.qsub("true", "-W", f"depend=afterok:{running}")
    cluster.ok("qdel", held, running)
    cluster.wait_for(dependant)
    cluster.qsub("[ $PBS_ARRAYID -gt 3 ] && sleep 999", "-t", "1-200")
    cluster.ok("qdel", "-t", "181-200", "5[]")
    cluster.ok("qhold", "5[180]")
    sign_in(page, web)
    wanted = {"Running": 4, "Queued": 172, "Held": 1, "Succeeded": 1, "Failed": 4, "Deleted": 23}
    expect_figures(page, **wanted)
    cluster.kill("pbs_server")
    cluster.up()
    page.reload()
    expect_figures(page, **wanted)

    assert Counter(cluster.states("-t")) == {"R": 4, "Q": 172, "H": 1, "C": 28}
    (since,) = parse_qs(tile(page, "Failed").get_attribute("href").partition("?")[2])["since"]
    start = datetime.fromtimestamp(int(since)).astimezone().isoformat()
    (usage,) = json.loads(cluster.torsion("usage", "--since", start, "--json"))
    assert [usage[key] for key in ("succeeded", "failed", "deleted")] == [1, 4, 23]
    for name, count in wanted.items():
        tile(page, name).click()
        see(page, f"{count} jobs and elements in all" if count > 1 else "1 job or element in all")
        page.go_back()

    tile(page, "Failed").click()
    expect_jobs(page, "5[1] 5[2] 5[3] 1")
    page.go_back()
    tile(page, "Queued").click()
    see(page, "172 queued")
    follow(page, "5[]")
    expect(page.locator(".cell")).to_have_count(200)
    assert [page.locator(f".cell.{kind}").count() for kind in ("failed", "deleted")] == [3, 20]

    # The address keeps the filter and the page.
    second_page = " ".join(f"5[{index}]" for index in range(58, 108))
    expect(page.get_by_role("heading", name="Elements", exact=True)).to_be_in_viewport()
    press(page, "Next")
    expect(page.get_by_role("link", name="5[58]", exact=True)).to_be_in_viewport()
    follow(page, "5[58]")
    see(page, "is queued")
    expect(page.get_by_role("link", name="5[]", exact=True)).to_be_visible()
    page.go_back()
    page.reload()
    expect_jobs(card(page, "Elements"), second_page)

    follow(page, "Jobs")
    for label, text, ids in (
        ("Search", "STDIN-58", "5[58]"),
        ("Search", HOST, " ".join(f"5[{index}]" for index in range(1, 8)) + " 3 1 0"),
        ("Queue", "other", ""),
    ):
        page.get_by_label(label).fill(text)
        expect_jobs(page, ids)

    follow(page, "Usage")
    cells = card(page, "By user").locator("tbody td")
    for heading, count in (("Succeeded", "1"), ("Failed", "4"), ("Deleted", "23")):
        expect(cells.and_(page.locator(f"[data-label={heading}]"))).to_have_text(count)
    with page.expect_download() as download:
        press(page, "Export CSV")
    (exported,) = csv.DictReader(download.value.path().read_text().splitlines())
    assert (exported["user"], float(exported["core_hours"])) == (usage["user"], usage["core_hours"])


def test_a_week_of_charts_and_a_reservation_are_shown_in_the_browsers_zone(
    cluster, make_page, request
):
    now = time.time()
    # The server was down on the fourth day.
    steps = [step for step in range(1000, 0, -1) if not 450 < step < 550]
    samples = [Sample(now - 600 * step, 4, step % 5, 0, step, 1, 30.0) for step in steps]
    cluster.kill("pbs_server")
    with opened(cluster.paths, PostgresLocation.of(cluster.paths), to_change=True) as store:
        cursors = {"trend": msgpack.encode(samples), "trend-unmerged": msgpack.encode([])}
        store.prepare(Changes(cursors=cursors))()
    cluster.up()
    cluster.ok("setres", "-n", "service", "-s", "+30:00", "-d", "1:00:00", "ALL")
    job = cluster.qsub("true", "-a", "209901020304")

    zone = "Asia/Kathmandu"
    page = make_page(timezone_id=zone)
    sign_in(page, request.getfixturevalue("web"))
    expect(page.locator(".track .reservation")).to_have_count(1)
    see(page, "service")
    expect_figures(page, Waiting=1, Held=0)
    press(page, "Week")
    chart = card(page, "Utilisation")
    first_at = datetime.fromtimestamp(samples[0].at - 600, ZoneInfo(zone))
    expect(chart.locator(".axis span").first).to_contain_text(f"{first_at:%H:%M}")
    assert chart.locator(".line").get_attribute("d").count("M") >= 2
    chart.locator(".plot").hover()
    expect(chart.locator(".legend")).to_contain_text("at ")

    visit(page, f"jobs/{job}")
    see(page, "days (2099-01-02 03:04 UTC")
    submitted_at = json.loads(cluster.torsion("show", job, "--json"))["job"]["submitted_at"]
    submitted = datetime.fromtimestamp(submitted_at, ZoneInfo(zone))
    expect(card(page, "Timeline")).to_contain_text(f"{submitted:%H:%M:%S}")
    follow(page, "Usage")
    with page.expect_download() as download:
        card(page, "By month").get_by_role("button").click()
    assert f'"{submitted:%Y-%m}"' in download.value.path().read_text()

"""The dashboard's pages about jobs, and how they behave while they are refreshed."""

import re
import signal
import sys

from playwright.sync_api import expect

from tests.support.browser import (
    card,
    expect_jobs,
    expect_title,
    follow,
    press,
    refresh_now,
    see,
    sign_in,
    visit,
)

MARKUP = "<img/src=x/onerror=window.ran=1>"
PROGRESS_BAR = r"printf 'step 10%%\rstep 99%%\n\033[1;31malarm\033[0m\033]0;title\007 ok\nsel'"


def test_a_sweeps_failures_are_shown_with_their_rows_and_can_be_rerun(cluster, web, page):
    cluster.torsion("run", "--each", "-", "--", "ls", "{}", stdin=f"{MARKUP}\n.\nabsent\n")
    cluster.wait_for("0[]")
    sign_in(page, web)
    visit(page, "jobs/0")
    expect_title(page, "0[] ls (failed)")
    failures = card(page, "Failures")
    for text in ("2 failed", f"0[1] {MARKUP}", "0[3] absent", "No such file"):
        expect(failures).to_contain_text(text)
    assert not page.evaluate("window.ran") and not page.locator("main img").count()

    page.locator(".cell.failed").last.click()
    expect(card(page, "Output")).to_contain_text("cannot access 'absent'")
    page.go_back()
    (cluster.work / "absent").touch()
    press(page, "Rerun the failures")
    expect_jobs(card(page, "Elements"), "1[1] 1[3]")
    expect(page.locator(".cell.succeeded")).to_have_count(1)
    follow(page, "0[]")
    see(page, "This array was rerun as 1[].")


def test_a_job_shows_its_output_usage_script_and_dependencies(cluster, web, page):
    parent = cluster.qsub("true")
    hold_memory = f"{sys.executable} -c 'import time; data = b\"x\" * 2**26; time.sleep(999)' &"
    options = ("-j", "oe", "-l", "nodes=1:ppn=2,mem=200mb", "-W", f"depend=afterok:{parent}")
    job, _ = cluster.start_gated(
        *options, before=f"{hold_memory}\n{PROGRESS_BAR}", then="echo ected"
    )
    cluster.qsub("true", "-W", f"depend=afterok:{job}", "-h")
    sign_in(page, web)
    visit(page, "jobs/1")
    output = card(page, "Output").locator("pre")
    expect(output).to_have_text("step 99%\nalarm ok\nsel")
    alarm = output.get_by_text("alarm", exact=True)
    expect(alarm).to_have_css("font-weight", "700")
    expect(alarm).to_have_css("color", "rgb(196, 43, 43)")
    expect(card(page, "Script")).to_contain_text("time.sleep(999)")
    see(page, "0 (afterok, met)")
    assert not page.get_by_role("button", name="Error").count() and ".e1" not in page.content()
    usage = card(page, "Usage")
    expect(usage.locator(".limit")).to_have_count(2)
    expect(usage).to_contain_text("Asked for2.00")
    expect(usage).to_contain_text(re.compile(r"Memory in use\d\d.*Asked for200 MB"))

    press(page, "Hold")
    see(page, "is already running; the hold will apply only if it is requeued")
    select = "({firstChild}) => getSelection().setBaseAndExtent(firstChild, 0, firstChild, 3)"
    output.get_by_text("sel").evaluate(select)
    cluster.open_gate()
    see(page, "selected")
    assert page.evaluate("getSelection().toString()") == "sel"


def test_a_job_that_fails_while_it_is_watched_shows_its_error(cluster, web, page):
    failure = r"printf '\033[31mValueError\033[0m: bad' >&2; exit 1"
    cluster.start_gated("-t", "1", before="echo starting", then=failure)
    sign_in(page, web)
    visit(page, "jobs/0[1]")
    expect(card(page, "Output").locator("pre")).to_have_text("starting")
    cluster.open_gate()
    expect(card(page, "Output").locator("pre")).to_have_text("ValueError: bad")
    follow(page, "0[]")
    expect(card(page, "Failures").locator("code")).to_have_text("ValueError: bad")
    cluster.ok("qdel", "-p", "0[]")
    see(page, "This page cannot be shown")


def test_warnings_are_shown_and_stale_data_is_marked(cluster, web, page):
    parent = cluster.qsub("true", "-h")
    cluster.qsub("true", "-W", f"depend=afterok:{parent}")
    cluster.ok("qhold", "-h", "o", parent)
    cluster.ok("qstop", "batch")
    sign_in(page, web)
    visit(page, "jobs/1")
    press(page, "Release")
    see(page, "still waits for its dependencies")
    follow(page, "0")
    see(page, "an operator's")
    press(page, "Release")
    expect_title(page, "0 STDIN (queued)")

    cluster.kill("pbs_server")
    press(page, "Hold")
    expect(page.get_by_role("button", name="Dismiss")).to_be_visible()
    see(page, "may be out of date")
    cluster.up()
    expect(page.get_by_role("alert")).to_be_empty()

    cluster.ok("qstart", "batch")
    follow(page, "Overview")
    see(page, "No problems.")
    web.process.send_signal(signal.SIGSTOP)
    try:
        see(page, "is overdue")
        expect(page.get_by_text("No problems.")).to_be_hidden()
    finally:
        web.process.send_signal(signal.SIGCONT)
    see(page, "No problems.")


def test_a_key_or_a_click_never_lands_on_another_job(cluster, web, page):
    for _ in range(3):
        cluster.qsub("true", "-h")
    sign_in(page, web)
    visit(page, "jobs?state=held")
    page.get_by_role("link", name="1", exact=True).focus()
    cluster.qsub("true", "-h")
    refresh_now(page)
    expect_jobs(page, "3 2 1 0")
    page.keyboard.press("Enter")
    expect_title(page, "1 ")

    def click_after(change, ids):
        """Points at job 1, lets the list change, and clicks without moving."""
        page.go_back()
        page.get_by_role("link", name="1", exact=True).hover()
        change()
        refresh_now(page)
        expect_jobs(page, ids)
        page.mouse.down()
        page.mouse.up()
        expect_title(page, "1 ")

    click_after(lambda: cluster.qsub("true", "-h"), "4 3 2 1 0")
    click_after(lambda: cluster.ok("qdel", "4", "3", "1"), "2 1 0")


def test_every_page_fits_a_phone(cluster, web, make_page):
    name = "a-long-name-" * 15
    cluster.start_gated("-N", name, "-l", "nodes=1:ppn=4,walltime=10:00", before=f"echo {name}")
    cluster.qsub("true", "-N", name, "-t", "1-30", "-l", "walltime=10:00")
    cluster.ok("qdel", "1[30]")
    page = make_page(viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)
    sign_in(page, web)
    node = page.locator(".node").get_attribute("href").removeprefix("#/")
    for path, text in (
        ("", "starts in"),
        ("jobs", "running"),
        ("jobs/0", "Peak memory"),
        ("jobs/1", "Map of the elements"),
        ("nodes", "Select all"),
        (node, "Load now"),
        ("usage", "By month"),
    ):
        visit(page, path)
        see(page, text)
        misfits = page.evaluate("""() => [...document.querySelectorAll("main *, header *")]
            .filter((element) => {
                const { right, height } = element.getBoundingClientRect();
                return right > 390 || (element.tagName === "BUTTON" && height < 44);
            }).map((element) => element.outerHTML.slice(0, 80))""")
        assert misfits == [], path

"""The dashboard's pages about nodes."""

from playwright.sync_api import expect

from tests.support.browser import (
    card,
    expect_figures,
    expect_jobs,
    follow,
    press,
    see,
    sign_in,
    visit,
)
from tests.support.shell import HOST


def test_a_node_shows_its_jobs_gpus_and_failures_and_can_be_drained(cluster, web, page):
    cluster.qmgr(f"set node {HOST} gpus = 2")
    cluster.wait_for(cluster.qsub("exit 7"))
    cluster.start_gated("-N", "trainer", "-l", "nodes=1:ppn=2:gpus=1,walltime=2:00:30")
    sign_in(page, web)
    expect_figures(page, GPUs_in_use="50%", Slots_in_use="50%")
    page.locator(".node").click()
    expect_jobs(card(page, "Jobs"), "1")
    expect(card(page, "Jobs").locator("[data-label='GPU numbers']")).to_have_text("0")
    expect(card(page, "Jobs")).to_contain_text("trainer")
    expect(card(page, "Load now")).to_contain_text("GPUs allocated1 of 2")
    expect(card(page, "Recent failures")).to_contain_text("exit status 7")

    page.get_by_label("Why").fill("x" * 2000)
    press(page, "Drain")
    see(page, "the note cannot be kept: it is not one line of at most 1024 characters")
    page.get_by_label("Why").fill("fan")
    press(page, "Drain")
    see(page, "The drain will be complete by")
    # The second half of a slow double click lands on "Return to service".
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.reload()
    see(page, "it is offline (fan)")
    press(page, "Return to service")
    press(page, "Drain")
    see(page, "The drain will be complete by")
    assert "fan" not in cluster.ok("pbsnodes", HOST)
    cluster.open_gate()
    see(page, "The drain is complete")

    cluster.qsub("true")
    follow(page, "Overview")
    see(page, "every node is offline")
    expect(page.get_by_text("No problems.")).to_have_count(0)


def test_many_nodes_are_searched_and_drained_together(cluster, web, page):
    names = [f"n{number:03}" for number in range(300)]
    cluster.qmgr(f"create node {','.join(names)} np = 8")
    cluster.ok("pbsnodes", "-o", "-N", "bad memory", "n289")
    sign_in(page, web)
    expect(page.locator(".dot")).to_have_count(301)
    see(page, "2,400 more are out of service")
    page.locator(".dot").nth(5).click()
    page.get_by_label("Why").fill("meant for one node")
    visit(page, "nodes/n006")
    see(page, "its load is unknown")
    expect(page.get_by_text("No problems.")).to_have_count(0)
    expect(page.get_by_label("Why")).to_have_value("")

    follow(page, "Nodes")
    press(page, "Next")
    expect(page.locator("tbody a").first).not_to_have_text("n000")
    page.get_by_label("Search").fill("n[10-289], n299")
    page.get_by_label("Select all 281").check()
    page.get_by_label("Select n010").uncheck()
    page.get_by_label("Why").fill("rack 2")
    press(page, "Drain 279 nodes")
    see(page, "Return 280 nodes to service")
    listed = cluster.ok("pbsnodes", "-l", "offline").splitlines()
    assert [line.split()[0] for line in listed] == [*names[11:290], "n299"]

    assert "note = bad memory" in cluster.ok("pbsnodes", "n289")

    # Only the selected nodes that the search still shows are changed.
    page.get_by_label("Search").fill("n1")
    press(page, "Return 100 nodes to service")
    press(page, "Drained")
    page.get_by_label("Search").fill("rack")
    see(page, "Found 179 of 301 nodes")

"""Driving the dashboard in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.shell import PATIENCE_S

expect.set_options(timeout=PATIENCE_S * 1000)


def see(page, text):
    expect(page.get_by_text(text).first).to_be_visible()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def sign_in(page, web):
    page.goto(web.link)
    see(page, "Schedule ahead")


def visit(page, path):
    """Goes to another page of the dashboard that is open."""
    page.goto(f"{page.url.partition('#')[0]}#/{path}")


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def tile(page, name):
    return page.locator(".tile").filter(has=page.get_by_text(name, exact=True))


def expect_figures(page, **figures):
    for name, figure in figures.items():
        expect(tile(page, name.replace("_", " ")).locator(".figure")).to_have_text(str(figure))


def expect_jobs(place, ids):
    """Waits until the table in this page or card lists exactly these jobs."""
    expect(place.locator("tbody td:first-child")).to_have_text(ids.split())


def refresh_now(page):
    """Makes the page refresh as it does by itself, but without the pause."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def expect_title(page, start):
    expect(page).to_have_title(re.compile(f"^{re.escape(start)}"))

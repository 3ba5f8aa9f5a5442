"""The fixtures for tests of `torsion web` and its dashboard."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.shell import PATIENCE_S
from tests.support.web import Web


@pytest.fixture
def web(cluster):
    cluster.variables["SECRET_OF_THE_WEB_PROCESS"] = "hush"
    started = Web(cluster)
    yield started
    started.stop()


@pytest.fixture
def make_page():
    """Opens pages, each with its own storage. The options are those of a Playwright context."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    faults = []

    def make(**options):
        context = browser.new_context(**{"locale": "en-GB", **options})
        context.set_default_timeout(PATIENCE_S * 1000)
        context.on("weberror", lambda fault: faults.append(fault.error))
        return context.new_page()

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        yield make
    assert not faults


@pytest.fixture
def page(make_page):
    return make_page()

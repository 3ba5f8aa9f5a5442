"""The dashboard, in Chromium."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.scheduling import submit
from tests.support.shell import HOST, PATIENCE_S, wait_until
from tests.support.web import Web
from torsion import Client, PbsError

MARKUP = "<img/src=x/onerror=window.ran=1>"
# Each way in which a page can reach another origin, with the token given away to it.
FOREIGN_REQUESTS = """async ([url, token]) => {
    const hold = `${url}/api/v1/jobs/0/hold`, outcomes = [];
    for (const [target, options] of [
        [hold, {method: "POST", mode: "no-cors", credentials: "include"}],
        [hold, {method: "POST", headers: {Authorization: `Bearer ${token}`}}],
        [`${url}/api/v1/jobs`, {credentials: "include"}],
        [`${url}/metrics`, {}],
    ]) outcomes.push(await fetch(target, options).then((it) => it.text(), () => ""));
    const frame = Object.assign(document.createElement("iframe"), {src: url});
    await new Promise((loaded) => { frame.onload = loaded; document.body.append(frame); });
    return outcomes.join("");
}"""


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<body>elsewhere</body>")


class Eavesdropper(Blank):
    def do_GET(self):
        self.server.heard.add(self.headers.get("Authorization", "").removeprefix("Bearer "))
        super().do_GET()


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        made, faults = browser.new_page(), []
        made.set_default_timeout(PATIENCE_S * 1000)
        made.on("pageerror", lambda error: faults.append(error))
        yield made
    assert not faults


def see(page, text):
    page.get_by_text(text).first.wait_for()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def test_the_dashboard_shows_the_cluster_and_changes_it_for_its_own_pages_alone(cluster, page):
    web, fetched = Web(cluster), []
    page.on("request", lambda request: fetched.append(request.url))
    cluster.start_gated(
        "-N",
        MARKUP,
        "-l",
        "nodes=1:ppn=4,walltime=10:00",
        before=f"echo '{MARKUP}' first",
        then="echo second; sleep 999",
    )
    submit(cluster, 2)
    page.goto(web.url)
    see(page, "paste what it prints")
    page.goto(web.link)
    see(page, "No problems.")
    assert "token" not in page.url and page.locator(".slots .used").count() == 4
    assert [page.locator(f".track .{kind}").count() for kind in ("running", "booked")] == [1, 1]
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    page.locator(".node").click()
    page.get_by_label("Why").fill(MARKUP)
    press(page, "Drain")
    see(page, f"it is offline ({MARKUP})")
    press(page, "Return to service")
    cluster.ok("qstop", "batch")
    see(page, "it is stopped, with 2 unfinished jobs")
    assert page.locator("main > :first-child .serious").count() == 1
    assert "offline" not in cluster.ok("pbsnodes", HOST)
    page.locator("svg .line").first.wait_for(state="attached")

    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Search").fill("onerror")
    page.wait_for_function("() => document.querySelectorAll('tbody tr').length === 1")
    assert MARKUP in page.locator("tbody").inner_text()
    page.get_by_role("link", name="0", exact=True).click()
    see(page, f"{MARKUP} first")
    see(page, "The script began")
    cluster.open_gate()
    see(page, "first second")
    assert not page.evaluate("window.ran") and not page.locator("main img").count()

    page.goto(f"{web.url}/#/jobs/1")
    see(page, "is queued")
    for button, text, state in (("Hold", "is held", "H"), ("Release", "is queued", "Q")):
        press(page, button)
        see(page, text)
        assert cluster.states("1") == state
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    see(page, "was ended before it could run")
    assert all(url.startswith(web.url) for url in fetched)

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as elsewhere:
        threading.Thread(target=elsewhere.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{elsewhere.server_port}")
        assert page.evaluate(FOREIGN_REQUESTS, [web.url, web.token]) == ""
        assert not page.frames[1].url.startswith(web.url)
        elsewhere.shutdown()
    assert cluster.job("0")["Hold_Types"] == "n"

    page.goto(web.url)
    see(page, "Schedule ahead")
    cluster.kill("pbs_server")
    see(page, "may be out of date")
    cluster.up()
    cluster.ok("torsion", "api-token", "--revoke", web.token)
    see(page, "it was revoked")
    web.stop()


def test_a_sweeps_page_shows_its_failures_with_their_rows_as_text(cluster, page):
    web = Web(cluster)
    cluster.torsion("run", "--each", "-", "--", "ls", "{}", stdin=f"{MARKUP}\n.\n")
    page.goto(web.link)
    see(page, "No problems.")
    page.goto(f"{web.url}/#/jobs/0")
    see(page, f"[1] {MARKUP}")
    see(page, "No such file")
    assert not page.evaluate("window.ran") and not page.locator("main img").count()
    web.stop()


def test_nothing_that_the_browser_keeps_outlives_a_killed_web_process(cluster, page):
    killed, pasted = Web(cluster), cluster.ok("torsion", "api-token").strip()
    port = int(killed.url.rpartition(":")[2])

    def stored():
        return page.evaluate("[localStorage, sessionStorage].flatMap(Object.values)")

    page.goto(killed.link)
    see(page, "No problems.")
    stolen = {killed.token, *stored()}
    page.evaluate("token => localStorage.setItem('token', token)", pasted)  # As 0.1.0 kept it.
    page.reload()
    see(page, "No problems.")
    stolen.update(stored())
    press(page, "Sign out")
    page.get_by_label("Token").fill(pasted)
    press(page, "Sign in")
    see(page, "No problems.")

    killed.process.kill()
    killed.process.wait()
    with ThreadingHTTPServer(("127.0.0.1", port), Eavesdropper) as successor:
        successor.heard = set()
        threading.Thread(target=successor.serve_forever, daemon=True).start()
        wait_until(lambda: successor.heard, "the open page to ask again")
        page.goto(killed.url)
        see(page, "elsewhere")
        stolen.update(stored(), successor.heard - {""})
        successor.shutdown()

    web = Web(cluster, "--port", str(port))
    assert len(stolen) == 4 and web.ask("me", token=pasted)[0] == 200
    for token in stolen:
        assert web.ask("me", token=token)[0] == 401
        with pytest.raises(PbsError, match="never made"), Client(cluster.home, token=token) as api:
            api.identity()
    page.goto(web.url)
    see(page, "that has stopped; sign in again")
    assert cluster.ok("torsion", "api-token", "--list").count("the link of") == 1
    web.stop()

"""Reaching the dashboard and signing in, and what other pages and programs cannot do."""

import shutil
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import card, follow, press, see, sign_in
from tests.support.scheduling import submit
from tests.support.shell import HOST, wait_until
from tests.support.web import Web
from torsion import Client, PbsError

SUB_PATH = "/hpc/torsion/"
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


class SubPathProxy(BaseHTTPRequestHandler):
    """Passes what is under /hpc/torsion/ on to `server.target`, with that target's own Host."""

    def forward(self):
        if not self.path.startswith(SUB_PATH):
            self.server.strays.append(self.path)
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        with closing(HTTPConnection(self.server.target)) as upstream:
            upstream.request(self.command, f"/{self.path.removeprefix(SUB_PATH)}", body, headers)
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.read())

    do_GET = do_POST = forward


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
    see(page, "is in service")
    follow(page, "Overview")
    cluster.ok("qstop", "batch")
    see(page, "it is stopped, with 2 unfinished jobs")
    assert page.locator("main > :first-child .serious").count() == 1
    assert "offline" not in cluster.ok("pbsnodes", HOST)
    page.locator("svg .line").first.wait_for(state="attached")

    follow(page, "Jobs")
    page.get_by_label("Search").fill("onerror")
    page.wait_for_function("() => document.querySelectorAll('tbody tr').length === 1")
    assert MARKUP in page.locator("tbody").inner_text()
    follow(page, "0")
    expect(card(page, "Output")).to_contain_text(f"{MARKUP} first")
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


def test_the_dashboard_works_over_tls(cluster, make_page):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    words = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    cluster.ok("openssl", *words.split())
    web = Web(cluster, "--cert", "cert", "--key", "key")
    page = make_page(ignore_https_errors=True)
    sign_in(page, web)
    page.locator(".node").click()
    press(page, "Drain")
    see(page, "The drain is complete")
    assert page.url.startswith("https://")
    web.stop()


def test_the_dashboard_works_behind_a_proxy_under_a_sub_path(cluster, web, page):
    cluster.output_of("echo through the proxy")
    with ThreadingHTTPServer(("127.0.0.1", 0), SubPathProxy) as proxy:
        proxy.target, proxy.strays = web.url.removeprefix("http://"), []
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{proxy.server_port}{SUB_PATH}#token={web.token}")
        page.locator(".node").click()
        press(page, "Drain")
        see(page, "The drain is complete")
        follow(page, "Jobs")
        follow(page, "0")
        expect(card(page, "Output")).to_contain_text("through the proxy")
        assert SUB_PATH in page.url and not proxy.strays
        page.close()
        proxy.shutdown()


def test_each_tab_keeps_its_own_sign_in_and_an_old_link_ends_none(cluster, web, page):
    other_token = cluster.ok("torsion", "api-token").strip()
    sign_in(page, web)
    page.goto(f"{web.url}/#token=session_0_00")
    see(page, "You are still signed in as before.")
    see(page, "Schedule ahead")

    second = page.context.new_page()
    second.goto(f"{web.url}/#token={other_token}")
    see(second, "Schedule ahead")
    cluster.ok("torsion", "api-token", "--revoke", other_token)
    see(second, "it was revoked")
    page.reload()
    see(page, "Schedule ahead")

    sign_in(second, web)
    press(page, "Sign out")
    see(second, "You have signed out in another tab.")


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
    assert len(stolen) == 3 and web.ask("me", token=pasted)[0] == 200
    for token in stolen:
        assert web.ask("me", token=token)[0] == 401
        with pytest.raises(PbsError, match="never made"), Client(cluster.home, token=token) as api:
            api.identity()
    page.goto(web.url)
    see(page, "that has stopped; sign in again")
    assert cluster.ok("torsion", "api-token", "--list").count("the link of") == 1
    web.stop()

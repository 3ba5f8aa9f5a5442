"""Output that is read from other hosts, and tokens that carry only their user's rights."""

import json
import sys

from tests.support.shell import wait_until

ASK = """import sys, urllib.request as http
method, path, token, *body = sys.argv[1:]
headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
url = f"http://127.0.0.1:8015/api/v1/{path}"
request = http.Request(url, "".join(body).encode() or None, headers, method=method)
try: response = http.urlopen(request)
except http.HTTPError as refusal: response = refusal
print(response.status, response.read().decode(), end="")
"""


def test_logs_follows_spooled_output_from_a_third_host(network, alice):
    node = network.add_node("n1", shared_homes=False)
    login = network.add_login_host("login", shared_homes=False)
    job_id = alice.qsub("echo first; until [ -e gate ]; do sleep 0.05; done; echo last")
    following = login.alice.spawn("torsion", "logs", "-f", job_id)
    assert following.stdout.readline() == "first\n"
    assert not (alice.work / "STDIN.o0").exists()
    for stranger in (login.bob, network.admin):
        assert "only a job's owner" in stranger.run("torsion", "logs", job_id).stderr
    node.alice.open_gate()
    assert (following.stdout.read(), following.wait()) == ("last\n", 0)
    node.kill()
    assert login.alice.ok("torsion", "logs", job_id) == "first\nlast\n"


def test_the_web_process_has_only_the_rights_of_each_token(network, node, alice):
    def ask(who, method, path, body=None):
        words = (method, path, tokens[who], *([json.dumps(body)] if body else ()))
        status, _, text = node.olga.ok(sys.executable, "-SIc", ASK, *words).partition(" ")
        return int(status), json.loads(text) if text[:1] in ("{", "[") else text

    users = {"alice": alice, "bob": network.bob, "admin": network.admin, "node's root": node.root}
    tokens = {name: login.ok("torsion", "api-token").strip() for name, login in users.items()}
    serving = node.olga.spawn("torsion", "web", "--no-link")
    assert serving.stdout.readline() == "Serving http://127.0.0.1:8015/\n"
    job = {"script": "id -un; sleep 999"}
    ids = [ask(user, "POST", "jobs", job) for user in ("alice", "admin")]
    assert (ids[0][0], ids[0][1]["id"]) == (201, "0.head") and ids[1][0] == 403
    wait_until(lambda: ask("alice", "GET", "jobs/0/output") == (200, "alice\n"))
    assert ask("alice", "GET", "jobs/0")[1]["output_spool"].endswith("/alice/0.head.OU")
    for who in ("bob", "node's root"):
        for words in (
            "DELETE jobs/0",
            "POST jobs/0/hold",
            "GET jobs/0/output",
            "POST nodes/n1/drain",
        ):
            assert ask(who, *words.split())[0] == 403, (who, words)
    assert ask("bob", "GET", "jobs/0")[1]["user"] == "alice"
    network.set("query_other_jobs = false")
    assert [ask("bob", "GET", route)[0] for route in ("jobs/0", "jobs/0/why")] == [403, 403]
    assert ask("bob", "GET", "jobs?user=alice")[1]["items"] == []
    assert [job["name"] for job in ask("bob", "GET", "schedule")[1]] == [""]
    assert (
        "you have no token"
        in network.bob.run("torsion", "api-token", "--revoke", tokens["alice"]).stderr
    )
    assert ask("admin", "POST", "nodes/n1/drain")[0] == ask("admin", "DELETE", "jobs/0")[0] == 204
    network.admin.ok("torsion", "api-token", "--revoke", tokens["alice"])
    assert ask("alice", "GET", "me")[0] == 401

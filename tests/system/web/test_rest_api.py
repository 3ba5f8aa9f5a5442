"""The REST API and the metrics of `torsion web`."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.shell import HOST, wait_until
from tests.support.web import Web

DEPLOY = Path(__file__).parents[3] / "deploy"
SCHEMATHESIS_SETTINGS = """
[checks]
enabled = true
use_after_free.enabled = false  # A deleted job stays answerable.
positive_data_acceptance.enabled = false  # No schema says what qsub takes.

[[operations]]
include-path = "/api/v1/jobs/{job_id}/rerun"
checks.negative_data_rejection.enabled = false  # Litestar takes 0 for false.
"""


def next_event(stream):
    fields = {}
    while "data" not in fields:
        name, _, value = stream.readline().decode().partition(":")
        assert name or value, "the stream has ended"
        fields[name] = value.strip()
    return fields["id"], json.loads(fields["data"])


def metrics(web, **options):
    families = text_string_to_metric_families(web.ask("/metrics", **options)[1])
    return {
        (sample.name, *sample.labels.values()): sample.value
        for each in families
        for sample in each.samples
    }


def test_jobs_are_submitted_once_paged_changed_and_streamed(cluster, web):
    stream = web.open("events")
    script = "#PBS -V -v SECRET_OF_THE_WEB_PROCESS\necho ${SECRET_OF_THE_WEB_PROCESS-unset} $PWD"
    job = {"script": script, "hold": True, "work_dir": str(cluster.work)}
    status, accepted = web.ask("jobs", "POST", job, Idempotency_Key="one")
    assert (status, accepted["id"]) == (201, f"0.{HOST}") and "not set" in accepted["warnings"][0]
    cluster.kill("pbs_server")
    assert web.ask("jobs")[0] == 503 and metrics(web) == {("torsion_up",): 0}
    cluster.up()
    assert web.ask("jobs", "POST", job, Idempotency_Key="one") == (201, accepted)
    assert "user hold" in web.ask("jobs/0/why")[1]["summary"]
    assert web.ask("jobs/0/release", "POST")[0] == 204
    (first, queued), *later = [next_event(stream) for _ in range(4)]
    assert [queued["kind"], *(event["kind"] for _, event in later)] == [
        "queued",
        "noted",
        "started",
        "ended",
    ]
    with web.open("events?job=0", Last_Event_ID=first) as resumed:
        assert next_event(resumed) == later[0]
    assert web.ask("jobs/0/output?offset=2") == (200, f"set {cluster.work}\n")
    assert web.ask("jobs/0/hold", "POST")[0] == 409

    cluster.qsub("true", "-h", "-t", "1-9:2")
    cluster.qsub("true", "-h")
    for path, wanted in (
        ("jobs?limit=2", "2 1[] 0"),
        ("jobs/1[]/elements?limit=2", "1[1] 1[3] 1[5] 1[7] 1[9]"),
    ):
        page, names = web.ask(path)[1], []
        while (
            names.extend(item["id"].split(".")[0] for item in page["items"])
            or page["next"] is not None
        ):
            page = web.ask(f"{path}&cursor={page['next']}")[1]
        assert names == wanted.split()
    assert web.ask("jobs/1%5B3%5D", "DELETE")[0] == 204 and cluster.states("-t", "1[]") == "HCHHH"
    assert [job["id"] for job in web.ask("jobs?state=complete")[1]["items"]] == [accepted["id"]]
    for status, words in (
        (404, ("jobs/99",)), (404, ("jobs/all", "DELETE")), (404, ("nodes/all/drain", "POST")),
        (400, ("jobs?limit=0",)), (400, ("jobs", "POST", {"script": "true", "nmae": "x"})),
        (422, ("jobs", "POST", {"script": "true", "queue": "nope"})),
    ):  # fmt: skip
        found, problem = web.ask(*words)
        assert found == status and problem["text"], words
    assert web.ask(f"nodes/{HOST}/drain?note=fan", "POST")[0] == 204
    assert "fan" in web.ask("nodes")[1]["items"][0]["reason"]

    figures = metrics(web, token="")
    assert (
        figures["torsion_jobs", "batch", "held"] == 5 and figures["torsion_nodes", "offline"] == 1
    )
    assert figures["torsion_runs_ended_total", "succeeded"] == figures["torsion_up",] == 1
    used = set(re.findall(r"torsion_\w+", (DEPLOY / "prometheus-alerts.yml").read_text()))
    used.remove("torsion_node_faults")  # It has a sample only for a node that has failed jobs.
    assert len(used) > 10 and used <= {key[0] for key in figures}


def test_a_sweep_is_submitted_looked_into_and_rerun(cluster, web):
    script = "echo {word}; exit {status}"
    rows = [{"word": "a b", "status": 0}, {"word": "<c>", "status": 2}]
    body = {"command": ["sh", "-c", script], "rows": rows, "work_dir": str(cluster.work)}
    status, accepted = web.ask("commands", "POST", body, Idempotency_Key="one")
    assert status == 201
    assert web.ask("commands", "POST", body, Idempotency_Key="one") == (201, accepted)
    cluster.wait_for(accepted["id"])
    first = web.ask("jobs/last/logs?limit=1")[1]
    assert (first["items"][0]["text"], first["next"]) == ("a b\n", 2)
    assert web.ask("jobs/last/logs?failed=true")[1]["items"][0]["text"] == "<c>\n"
    (group,) = web.ask("jobs/last/why")[1]["failures"]
    assert group["examples"][0]["row"] == {"word": "<c>", "status": "2"}
    assert web.ask("history?job=last&failed=true")[1]["items"][0]["row"]["word"] == "<c>"
    assert web.ask("jobs/last/script")[1] == f"sh -c '{script}'\n"
    rerun_id = web.ask("jobs/last/rerun", "POST", {"failed": True})[1]["id"]
    assert web.ask("jobs/last/rerun", "POST", {}, Idempotency_Key="one")[0] == 400
    cluster.wait_for(rerun_id)
    assert len(web.ask("jobs/last/logs?with_reruns=true")[1]["items"]) == 2
    details = web.ask("jobs/last/details")[1]
    assert (details["job"]["id"], details["indices"]) == (rerun_id, "2")
    assert web.ask("commands", "POST", body | {"resume": True})[1]["skipped"] == 1
    status, problem = web.ask("commands", "POST", body | {"command": ["echo", "{wrod}"]})
    assert status == 422 and "{word}" in str(problem)


def test_history_is_paged_and_filtered_by_node(cluster, web):
    ids = [cluster.qsub("true", "-N", "one"), cluster.qsub("true", "-N", "many", "-t", "5-7")]
    cluster.ok("torsion", "wait", *ids)
    (node,) = web.ask("nodes")[1]["items"]
    pages, cursor = [], "0-0"
    while cursor:
        page = web.ask(f"history?node={node['name']}&limit=2&cursor={cursor}")[1]
        pages.append([job["name"] for job in page["items"]])
        cursor = page["next"]
    assert pages == [["one", "many-5"], ["many-6", "many-7"]]
    assert len(web.ask("history?name=many")[1]["items"]) == 3
    assert web.ask("history?node=other")[1] == {"items": [], "next": None}
    assert web.ask("history?cursor=x")[0] == 400


def test_tokens_expire_can_be_revoked_and_are_not_stored(cluster, web):
    def make(*words):
        return cluster.ok("torsion", "api-token", *words).strip()

    brief, lasting = make("--expires", "1"), make("--label", "for the portal")
    stream = web.open("events", token=lasting)
    assert web.ask("me", token=lasting)[1]["manager"]
    assert [web.ask("jobs", token=token)[0] for token in ("", "wrong")] == [401, 401]
    wait_until(lambda: "it has expired" in web.ask("me", token=brief)[1].get("cause", ""))
    for headers in (
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "same-site"},
    ):
        assert web.ask("jobs", "POST", {"script": "true"}, **headers)[0] == 403
    assert web.ask("jobs", Origin=web.url) == (200, {"items": [], "next": None})
    (row,) = [line for line in make("--list").splitlines() if line.endswith("for the portal")]
    make("--revoke", row.split()[0])
    assert "revoked" in web.ask("me", token=lasting)[1]["cause"]
    cluster.qsub("true", "-h")
    assert b"data" not in stream.read()
    stored = b"".join(path.read_bytes() for path in cluster.home.rglob("*") if path.is_file())
    assert not any(token.encode()[8:] in stored for token in (brief, lasting, web.token))

    cluster.qmgr("set server submit_filter = /bin/cat")
    assert "submit filter" in web.ask("jobs", "POST", {"script": "true"})[1]["text"]
    port = web.url.rpartition(":")[2]
    assert "Address already in use" in cluster.run("torsion", "web", "--port", port).stderr


def test_tls_and_guarded_metrics(cluster):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    words = "req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test -addext"
    cluster.ok("openssl", *words.split(), "subjectAltName=IP:127.0.0.1")
    assert "cannot use cert" in cluster.run("torsion", "web", "--cert", "cert").stderr
    assert (
        "in the clear" in cluster.run("torsion", "web", "--host", "0.0.0.0", "--port", "0").stderr
    )
    context = ssl.create_default_context(cafile=cluster.work / "cert")
    web = Web(cluster, "--cert", "cert", "--key", "key", "--metrics", "token", context=context)
    assert web.url.startswith("https://127.0.0.1:") and metrics(web)["torsion_slots",] == 4
    assert [web.ask("/metrics", token=token)[0] for token in ("", "wrong")] == [401, 401]
    web.stop()
    assert len(cluster.ok("torsion", "api-token", "--list").splitlines()) == 1

    (cluster.work / "gmetric").write_text('#!/bin/sh\necho "$1 $2"\n')
    (cluster.work / "gmetric").chmod(0o755)
    sent = cluster.ok(sys.executable, DEPLOY / "gmetric.py", env={"PATH": str(cluster.work)})
    assert "--name=torsion_used_slots --value=0\n" in sent


def test_the_api_keeps_to_its_openapi_document(cluster, web):
    cluster.output_of("echo some")
    cluster.qsub("true", "-h", "-t", "1-3")
    # Whatever script it makes up must never run.
    cluster.qmgr("set server scheduling = false")
    (cluster.work / "schemathesis.toml").write_text(SCHEMATHESIS_SETTINGS)
    words = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{web.url}/openapi.json",
        "--header",
        f"Authorization: Bearer {web.token}",
        "--max-examples",
        "10",
        "--generation-deterministic",
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "60",
        "--exclude-path",
        "/api/v1/events",  # A stream never ends.
    ]
    variables = {"PATH": os.defpath, "HOME": str(cluster.work), "NO_COLOR": "1"}
    result = subprocess.run(words, cwd=cluster.work, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and "Tested: 30" in result.stdout, result.stdout + result.stderr

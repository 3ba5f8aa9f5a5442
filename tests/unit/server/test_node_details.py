"""What the APIs say about a node, and draining nodes through them."""

import pytest

from torsion import PbsError


def notes(site):
    return {node.name: (node.state, node.note) for node in site.call("nodes")}


def test_a_node_lists_its_jobs_and_says_when_a_drain_will_be_complete(make_site):
    site = make_site({"n1": (4, 8, 2), "n2": 4})
    started_at = site.now
    site.qsub("work", "-l", "nodes=n1:gpus=1+n2:ppn=3,walltime=1:00:00")
    site.qsub("work", "-l", "nodes=n1,walltime=2:00:00")
    site.wait(60)
    site.call("drain", "n1", "fan")
    details = site.call("node", "n1")
    assert [(job.slots, job.gpu_numbers, job.ends_by - started_at) for job in details.jobs] == [
        (1, [0], 3600),
        (1, [], 7200),
    ]
    assert details.last_end == details.node.drained_by == started_at + 7200
    assert details.findings[0].cause == "it is offline (fan)"
    site.qsub("work", "-l", "nodes=n2")
    assert site.call("node", "n2").last_end is None


def test_a_note_lasts_only_as_long_as_its_drain(make_site):
    site = make_site({"n1": 1, "n2": 1, "n3": 1})
    site.ok("pbsnodes", "-N", "rack 3", "n3")
    site.call("drain", "n1", "fan")
    site.call("drain", ["n1", "n2"])
    assert notes(site) == {
        "n1": ("offline", "fan"),
        "n2": ("offline", ""),
        "n3": ("free", "rack 3"),
    }
    site.call("drain", "n3", "new kernel")
    assert notes(site)["n3"] == ("offline", "rack 3; drained: new kernel")
    site.call("undrain", ["n1", "n2", "n3"])
    assert notes(site) == {"n1": ("free", ""), "n2": ("free", ""), "n3": ("free", "rack 3")}


def test_a_refused_drain_changes_no_node(make_site):
    site = make_site({"n1": 1, "n2": 1})
    for shell, names, note, message in (
        (site, ["n1", "n9"], "", "n9"),
        (site, ["n1", "n2"], "x" * 2000, "at most 1024 characters"),
        (site.login("alice", 2001), ["n1", "n2"], "", "Unauthorized"),
    ):
        with pytest.raises(PbsError, match=message):
            shell.call("drain", names, note)
    assert set(notes(site).values()) == {("free", "")}


def test_a_node_remembers_the_failed_attempts_of_jobs_that_were_retried(make_site):
    site = make_site({"n1": 1})
    job = site.qsub("work", "-l", "retries=1")
    site.end(job, status=4)
    site.end(job)
    assert [(each.id, each.exit_status) for each in site.call("node", "n1").retried] == [(job, 4)]


def test_no_end_is_promised_for_the_drain_of_a_silent_node(make_site):
    site = make_site({"n1": 1})
    site.qsub("work", "-l", "walltime=1:00:00")
    site.call("drain", "n1")
    del site.rig.node_runs["n1"]
    site.wait(60)
    details = site.call("node", "n1")
    assert details.last_end is None and not details.node.answering

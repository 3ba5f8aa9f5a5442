"""Arrays whose elements take turns on one node."""

from tests.support.shell import wait_until

ELEMENTS, PADDING_BYTES = 30, 60_000


def test_each_element_gets_its_own_array_and_the_variables_are_sent_once(make_cluster):
    cluster = make_cluster()
    cluster.up("--slots", "2")
    cluster.qmgr("set server scheduling = false")
    for name in "abc":
        script = f"#!/bin/sh\necho {name} $NAME ${{#PADDING}} >> ran"
        options = ("-t", f"1-{ELEMENTS}%1", "-v", f"NAME={name},PADDING={name * PADDING_BYTES}")
        cluster.qsub(script, "-d", ".", "-o", "/dev/null", "-j", "oe", *options)
    mom = cluster.daemon("pbs_mom")
    before = mom.io_counters()
    cluster.qmgr("set server scheduling = true")
    wait_until(lambda: cluster.states() == "CCC")
    lines = (cluster.work / "ran").read_text().splitlines()
    assert sorted(lines) == [
        f"{name} {name} {PADDING_BYTES}" for name in "abc" for _ in range(ELEMENTS)
    ]
    # Each array goes once to each shepherd, and there are a few of those.
    assert mom.io_counters().write_chars - before.write_chars < 25 * PADDING_BYTES

"""Queues' bounds and defaults, and the checks on a job that is changed."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.support.rig import Rig
from torsion.client.submit.api_batches import BatchSubmission
from torsion.client.submit.api_request import JobRequest
from torsion.client.submit.user_context import TokenContext
from torsion.daemon.own_user import own_account
from torsion.model.resource_request import ProcessLimits
from torsion.pbs import errors, output_paths, qmgr_parser
from torsion.protocol import requests
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.rules.events import Caller


def site(*commands, nodes=6):
    """Returns a rig that these qmgr commands have set up."""
    rig = Rig([(4, 8, 0)] * nodes)
    for command in commands:
        rig.ask(requests.Manage(*qmgr_parser.parse_command(command)))
    return rig


def routing(*commands):
    """The routing queue `entry` tries `high`, `mid` and `low`."""
    entry = 'c q entry queue_type=route, route_destinations="high,mid,low", enabled=t, started=t'
    return site(entry, *commands)


def submit_message(resources="", queue="low", name="job", **fields):
    asked = dict(item.split("=", 1) for item in resources.split(",") if item)
    return requests.Submit(b"true", name, b"/work", destination=queue, resources=asked, **fields)


def submit(rig, *words, **fields):
    rig.ask(submit_message(*words, **fields))
    return rig.cluster.jobs[rig.cluster.server.next_job_number - 1]


def answer(rig, request, user="ada"):
    """Returns the reply, which may be a refusal."""
    rig.send(request, user)
    return rig.commit()[0]


@pytest.mark.parametrize(
    ("resources", "queue"),
    [
        ("nodes=5:ppn=2", "high"),
        ("nodes=2:ppn=2", "mid"),
        ("nodes=1:ppn=4", "low"),
        ("ncpus=3", "mid"),
        ("ncpus=2", "low"),
        ("select=2:ncpus=1", "low"),
        ("select=2:ncpus=2", "mid"),
        ("", "low"),
    ],
)
def test_torques_recipe_for_routing_by_size(resources, queue):
    rig = routing(
        "s q high resources_min.ncpus=17, resources_min.nodect=5",
        "s q mid resources_min.ncpus=3, resources_min.nodes=2",
        "s q low resources_min.ncpus=1, resources_default.ncpus=1",
    )
    assert submit(rig, resources, "entry").request_group.queue == queue


@pytest.mark.parametrize(
    ("bound", "passes", "fails"),
    [
        ("ncpus=3", "nodes=2:ppn=2", "ncpus=2"),
        ("procs=8", "nodes=1", "procs=2"),
        ("nodect=2", "procs=8", "nodes=1:ppn=4"),
        ("procct=3", "nodes=2:ppn=2", ""),
        ("mem=4gb", "pmem=1gb", "nodes=1:mem=1gb"),
        ("walltime=2:00:00", "", "walltime=60"),
    ],
)
def test_a_minimum_holds_for_what_the_job_names(bound, passes, fails):
    rig = site(f"s q low resources_min.{bound}", "s s resources_default.walltime=1:00:00")
    assert submit(rig, passes).request_group.queue == "low"
    assert "cannot satisfy queue min" in answer(rig, submit_message(fails)).text


@pytest.mark.parametrize("where", ["server", "queue low"])
@pytest.mark.parametrize("value", ["1", "1:ppn=1", "2:ppn=4", "1+1"])
def test_a_count_in_neednodes_is_not_taken_for_a_property(where, value):
    rig = site(f"set {where} resources_default.neednodes = {value}")
    assert submit(rig).request_group.request.slots == 1 and rig.states() == "R"


@pytest.mark.parametrize(
    ("setting", "asked", "source"),
    [
        ("s s resources_default.neednodes=1", "nodes=7", ""),
        ("s s resources_default.mem=1gb", "nodes=7", ""),
        ("s s resources_default.neednodes=big", "", "the server"),
        ("s q low resources_default.mem=99gb", "", "queue low"),
    ],
)
def test_a_refusal_names_a_default_only_if_that_is_the_cause(setting, asked, source):
    cause = answer(site(setting), submit_message(asked)).cause
    assert cause and cause.partition(" is from the settings of ")[2] == source


def test_ncpus_bounds_the_largest_chunk_and_procct_all_slots():
    rig = site("s q low resources_max.ncpus=2, resources_max.procct=4")
    assert submit(rig, "procs=4").request_group.request.slots == 4
    assert "max ncpus" in answer(rig, submit_message("nodes=1:ppn=3")).text
    assert "max procct" in answer(rig, submit_message("procs=5")).text


def test_pvmem_limits_each_process_beside_a_larger_vmem():
    ceilings = submit(site(), "vmem=2gb,pvmem=100mb").request_group.request.process_limits
    assert ceilings == ProcessLimits(0, 2 << 30, 0, 100 << 20, 0)


@pytest.mark.parametrize("value", ["big", "1:big", "1:ppn=2:big", "1:big|huge"])
def test_no_job_escapes_its_queues_neednodes(value):
    rig = site("s n n3 properties=big", f"s q low resources_default.neednodes = {value}")
    assert rig.nodes_of(submit(rig).number) == ["n3"]
    assert answer(rig, submit_message("neednodes=n1")).code == errors.OVER_LIMITS[0]


@pytest.mark.parametrize(
    ("defaults", "slots"),
    [(("ncpus=1", "nodes=1:ppn=4"), 4), (("ncpus=2", "nodes=1"), 2), (("procs=1", "nodes=1"), 1)],
)
def test_several_default_sizes_neither_clash_nor_add_up(defaults, slots):
    rig = site(*(f"s q low resources_default.{default}" for default in defaults))
    assert submit(rig).request_group.request.slots == slots


def test_a_maximum_of_memory_reserves_none():
    rig = site("s q low resources_max.mem=1tb, resources_max.pmem=8gb")
    assert submit(rig).request_group.request.memory_bytes == 0
    assert "max pmem" in answer(rig, submit_message("pmem=9gb")).text


def test_the_servers_default_gives_way_to_a_chosen_queues_maximum():
    rig = routing("s s resources_default.walltime=9:00", "s q high resources_max.walltime=60")
    assert submit(rig, "", "high").request_group.request.walltime_s == 60
    assert submit(rig, "", "entry").request_group.queue == "mid"


def test_a_resource_that_the_site_has_declared_has_no_built_in_meaning():
    rig = site('s s extra_resc="arch,tpn,flags"')
    request = submit(rig, "arch=any,tpn=many,flags=some").request_group.request
    assert (request.among, request.slots) == ((), 1)
    submit(rig, "tpn=many", held=True)
    rig.ask(requests.Manage("unset", "server", [], [("extra_resc", "", "")]))
    assert "'many' is not" in answer(rig, requests.Move(["1"], "high")).problems[0].cause


def test_a_false_property_picks_the_nodes_without_it():
    rig = site("s n n1,n2,n4 properties=old", nodes=4)
    assert rig.nodes_of(submit(rig, "select=1:ncpus=1:old=False").number) == ["n3"]
    mixed = submit(rig, "select=1:old=False+1:old=True")
    assert rig.nodes_of(mixed.number)[0] == "n3" and len(rig.nodes_of(mixed.number)) == 2


@pytest.mark.parametrize("name", ["run_$USER", "$HOME", "a^array_index^"])
def test_a_jobs_name_appears_unchanged_in_the_names_of_its_files(name):
    rig = site()
    rig.ask(requests.SubmitMany([submit_message(name=job_name) for job_name in ("plain", name)]))
    submit(rig, name=name, array="7", output_path=b"/logs/$USER/", error_path=b"/logs/$USER.e2")
    known = {b"USER": b"ada", b"HOME": b"/home/ada"}
    paths = output_paths.remote_paths(rig.engine.spec(1), None, known)
    assert [path for _, path in paths.values()] == [f"/work/{name}.{s}1".encode() for s in "oe"]
    paths = output_paths.remote_paths(rig.engine.spec(2), 7, known)
    assert paths["o"][1] == f"/logs/ada/{name}.o2-7".encode()
    assert paths["e"][1] == b"/logs/ada.e2-7"


def test_a_host_in_another_domain_is_not_taken_for_the_clusters_own():
    rig = site()
    for host in ("head.archive.example", "n1.archive.example"):
        assert "is not one" in answer(rig, submit_message(stage_out=[(b"a", host, b"/a")])).cause


def test_only_variables_that_are_given_by_name_replace_the_nodes():
    rig = site()
    submit(rig, held=True, exported={b"HOME": b"/a", b"TMPDIR": b"/b"}, variables={b"HOME": b"/c"})
    assert rig.engine.spec(0).named_variables == ("HOME",)
    rig.ask(requests.Alter(["0"], variables={b"TMPDIR": b"/d"}))
    assert rig.engine.spec(0).named_variables == ("HOME", "TMPDIR")


def test_qalter_refuses_a_dependency_that_would_end_the_job():
    rig = site()
    rig.end(submit(rig).number, status=1)
    submit(rig, held=True)
    (problem,) = answer(rig, requests.Alter(["1"], depend="afterok:0")).problems
    assert problem.code == errors.BAD_DEPENDENCY[0] and rig.states() == "CH"


def test_deleting_only_what_runs_keeps_what_waits():
    rig = site(nodes=1)
    submit(rig, "ncpus=4", array="1-2")
    submit(rig)
    rig.ask(requests.Delete([], everything=True, running_only=True))
    assert rig.states() == "EQQ"


@pytest.fixture
def filtering():
    """Returns a rig with a submit filter and one held job."""
    rig = site()
    submit(rig, "walltime=60", held=True)
    rig.ask(requests.Manage("set", "server", [], [("submit_filter", "=", "/filter")]))
    return rig


@pytest.mark.parametrize(
    ("change", "option"),
    [
        (requests.Alter(["0"], resources={"walltime": "9000"}), ("l", b"walltime=9000")),
        (requests.Alter(["0"], account="rich"), ("A", b"rich")),
        (requests.Alter(["0"], extensions="QOS:high"), ("l", b"qos=high")),
        (requests.Move(["0"], "high"), ("q", b"high")),
    ],
)
def test_a_change_waits_until_the_filter_has_seen_it(filtering, change, option):
    before = filtering.cluster.jobs[0].request_group
    reply = answer(filtering, change)
    (proposal,) = reply.proposals
    assert option in proposal.after and option not in proposal.before
    assert reply.problems and filtering.cluster.jobs[0].request_group == before
    filtering.ask(replace(change, approved=frozenset([proposal.digest])))
    assert filtering.cluster.jobs[0].request_group != before


def test_two_changes_cannot_each_pass_the_filter_alone(filtering):
    changes = [requests.Alter(["0"], resources=asked) for asked in ({"ncpus": "4"}, {"mem": "1gb"})]
    digests = frozenset(answer(filtering, change).proposals[0].digest for change in changes)
    filtering.ask(replace(changes[0], approved=digests))
    assert answer(filtering, replace(changes[1], approved=digests)).problems


def test_holds_and_an_operators_change_to_anothers_job_need_no_filter(filtering):
    filtering.ask(requests.Alter(["0"], resources={"walltime": "9000"}), user="olga")
    filtering.ask(requests.Alter(["0"], holds="n"))
    assert filtering.cluster.live_run(0, None).record.walltime_s == 9000


def test_a_key_that_is_used_again_for_another_job_is_refused():
    rig, user = site(), own_account().user

    def ask(request, request_id):
        decoded = msgpack.decode(pack(request), type=requests.SubmitMany)
        rig.engine.take_request(
            0, Caller(user, 1000, "lab", "head", False), request_id, decoded, rig.now
        )
        return unpack(msgpack.encode(rig.commit()[0]))

    def send(job):
        batches = BatchSubmission(ask, TokenContext(user), None, "run-17")
        batches.send([job])
        return batches.results[0].result

    assert send(JobRequest("true")) == send(JobRequest("true")) == "0.head"
    for other in (JobRequest("false"), JobRequest("true", variables={"A": "1"})):
        with pytest.raises(errors.PbsError, match="has been used for other jobs"):
            send(other)
    assert rig.cluster.server.next_job_number == 1

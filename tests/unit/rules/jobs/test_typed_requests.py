"""A front end can submit and modify jobs with typed requests alone, and gets typed refusals."""

import pytest
from msgspec.structs import replace

from tests.support.rig import Rig
from torsion.model.job import Condition
from torsion.model.job_refusal import JobRefused, Reason
from torsion.model.job_request import (
    Arrangement,
    ArrayRequest,
    CheckpointOptions,
    Dependencies,
    DependencyTerm,
    Destination,
    HoldKind,
    JoinedStreams,
    MailPoint,
    ModifyRequest,
    Resources,
    Sharing,
    SubmitRequest,
    WarningSignal,
)
from torsion.model.resource_request import Checkpointing, Chunk, Mechanism
from torsion.model.settings import LoginShell
from torsion.pbs import qmgr_parser, refusals, resources
from torsion.protocol import requests
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import modify_job, submit_job
from torsion.rules.jobs.job_action import FollowUp
from torsion.rules.jobs.selection import SelectedJob

GB = 2**30
ADA = Caller("ada", 1000, "lab", "head", manager=False)


@pytest.fixture
def rig():
    return Rig([(4, 8, 1)] * 3)


def configure(rig, command):
    rig.ask(requests.Manage(*qmgr_parser.parse_command(command)))


def accept(rig, **fields):
    request = SubmitRequest(**{"script": b"true", "name": "fit", "work_dir": b"/work", **fields})
    accepted = submit_job.submit(rig.cluster, ADA, request, StoredRecords())
    rig.commit()
    return accepted


def submit(rig, **fields):
    accept(rig, **fields)
    return rig.cluster.jobs[rig.cluster.server.next_job_number - 1]


def modify(rig, job, **fields):
    stored = StoredRecords(specs={job.number: rig.engine.spec(job.number)})
    request = ModifyRequest(**fields)
    change = modify_job.JobModification(rig.cluster, ADA, SelectedJob.whole(job), request, stored)
    change.apply(FollowUp())
    rig.commit()


def refusal_of(action, *arguments, **fields):
    with pytest.raises(JobRefused) as caught:
        action(*arguments, **fields)
    return caught.value


def test_resources_in_numbers_are_scheduled_and_listed(rig):
    wanted = Resources(nodes=(Chunk(2, 4, gpus=1),), memory_bytes=2 * GB, walltime_s=5400)
    job = submit(rig, resources=wanted)
    request = job.request_group.request
    assert (request.chunks, request.memory_bytes) == (wanted.nodes, 2 * GB)
    assert request.walltime_s == 5400 and rig.nodes_of(job.number) == ["n1", "n2"]
    assert rig.engine.spec(job.number).resources == {
        "nodes": "2:ppn=4:gpus=1",
        "mem": "2gb",
        "walltime": "01:30:00",
        "nodect": "2",
    }


@pytest.mark.parametrize(
    "wanted",
    [
        Resources(nodes=(Chunk(2, 4, ("big",), 1, GB), Chunk(names=("7",)))),
        Resources(chunks=(Chunk(2, 4, ("big",), 1, GB, ranks=2, without=("old",)),)),
        Resources(cores=3, gpus_per_node=2, gpu_properties=("tesla",)),
        Resources(slots=8, slots_per_node=4, more_per_node=True, spread=True),
        Resources(arrangement=Arrangement.PACK, whole_nodes=True, sharing=Sharing.SINGLE_USER),
        Resources(walltime_s=0, cpu_s=90, process_cpu_s=30, file_bytes=1000),
        Resources(memory_bytes=0, slot_memory_bytes=1, virtual_bytes=GB, process_virtual_bytes=2),
        Resources(among=(("a", "b"), ("c",)), avoided=("n1",), generic={"matlab": 2, "ansys": 1}),
        Resources(qos="high", reservation="course", warning=WarningSignal(10, 300, True)),
        Resources(niceness=0, login_shell=LoginShell.NEVER, prologue="/a b", epilogue="/c"),
        Resources(recorded={"jobfs": "10GB"}),
    ],
)
def test_resources_are_read_back_the_same_from_the_job_record(wanted):
    listed = resources.as_list(wanted, declared=["jobfs"])
    assert replace(resources.parse(listed, declared=["jobfs"]), spelling={}) == wanted


def test_a_queue_fills_in_what_is_left_out_but_not_a_limit_of_zero(rig):
    configure(rig, "set queue low resources_default.walltime=60, resources_default.mem=1gb")
    request = submit(rig, queue="low", resources=Resources(memory_bytes=0)).request_group.request
    assert (request.walltime_s, request.memory_bytes) == (60, 0)


def test_an_array_runs_within_its_limit(rig):
    job = submit(rig, array=ArrayRequest((range(1, 10, 2), range(20, 21)), limit=2))
    assert list(job.array.indices()) == [1, 3, 5, 7, 9, 20]
    assert rig.states(job.number) == "RRQQQQ"
    assert rig.engine.spec(job.number).array_request == "1-9:2,20%2"


def test_a_job_waits_for_its_dependency(rig):
    parent = submit(rig)
    term = DependencyTerm(Condition.SUCCEEDED, parent.number)
    child = submit(rig, dependencies=Dependencies(after=(term,)))
    assert rig.states(child.number) == "H"
    rig.end(parent.number)
    assert rig.states(child.number) == "R"


def test_checkpoint_options_add_to_the_queues(rig):
    configure(rig, "set queue low checkpoint_defaults='shutdown,depth=3'")
    options = CheckpointOptions(interval_s=90, signal=10, directory="/images")
    job = submit(rig, queue="low", checkpoint=options)
    assert job.request_group.checkpointing == Checkpointing(
        Mechanism.SIGNAL, 10, 90, 3, True, b"/images"
    )
    disabled = submit(rig, queue="low", checkpoint=CheckpointOptions(enabled=False))
    assert disabled.request_group.checkpointing is None


def test_streams_mail_and_plain_options_are_stored(rig):
    job = submit(
        rig,
        output_path=Destination(b"/logs/"),
        join=JoinedStreams.OUTPUT,
        mail_points=(MailPoint.BEGIN, MailPoint.END),
        project="survey",
        priority=5,
        rerunnable=False,
    )
    spec = rig.engine.spec(job.number)
    assert (spec.output_path, spec.join) == (b"/logs/fit.o0", JoinedStreams.OUTPUT)
    assert (spec.project, job.request_group.priority) == ("survey", 5)
    assert (job.mail_points, job.rerunnable) == ("be", False)


def test_a_warning_names_its_field(rig):
    (warning,) = accept(rig, error_path=Destination(b"/logs/", "far")).warnings
    assert warning.field == "error_path"
    assert refusals.as_warning(warning).startswith("-e: far is not in this cluster")


@pytest.mark.parametrize(
    ("fields", "reason", "field"),
    [
        ({"name": "two words"}, Reason.INVALID_VALUE, "name"),
        ({"account": "two words"}, Reason.INVALID_VALUE, "account"),
        ({"shell": b"sh"}, Reason.INVALID_VALUE, "shell"),
        ({"work_dir": b"relative"}, Reason.INVALID_VALUE, "work_dir"),
        ({"error_path": Destination(b"/dev/stderr")}, Reason.PATH_IS_A_STREAM, "error_path"),
        ({"queue": "nowhere"}, Reason.UNKNOWN_QUEUE, "queue"),
        ({"group": "wheel"}, Reason.NOT_IN_GROUP, "group"),
        ({"array": ArrayRequest(())}, Reason.INVALID_ARRAY, "array"),
        ({"array": ArrayRequest((range(5, 1, -1),))}, Reason.INVALID_ARRAY, "array"),
        ({"array": ArrayRequest((range(3),), limit=0)}, Reason.INVALID_ARRAY, "array"),
        ({"array": ArrayRequest((range(2**30),))}, Reason.ARRAY_TOO_LARGE, "array"),
        ({"checkpoint": CheckpointOptions(depth=1000)}, Reason.INVALID_VALUE, "checkpoint"),
        ({"resources": Resources(walltime_s=-1)}, Reason.INVALID_RESOURCE, "resources.walltime"),
        ({"resources": Resources(nodes=(Chunk(0),))}, Reason.INVALID_CHUNKS, "resources.nodes"),
        (
            {"resources": Resources(nodes=(Chunk(ranks=1),))},
            Reason.INVALID_RESOURCE,
            "resources.nodes",
        ),
        ({"resources": Resources(recorded={"x": "1"})}, Reason.UNKNOWN_RESOURCE, "resources.x"),
        ({"resources": Resources(cores=2, slots=2)}, Reason.CONFLICTING_RESOURCES, "resources"),
        ({"resources": Resources(cores=5)}, Reason.NO_SUITABLE_NODES, "resources"),
        (
            {"dependencies": Dependencies(after=(DependencyTerm(Condition.ENDED, 99),))},
            Reason.INVALID_DEPENDENCY,
            "dependencies",
        ),
    ],
)
def test_a_refusal_has_a_reason_and_a_field_and_makes_no_job(rig, fields, reason, field):
    refusal = refusal_of(submit, rig, **fields)
    assert (refusal.reason, refusal.field) == (reason, field)
    assert rig.cluster.server.next_job_number == 0


def test_a_bound_names_the_resource(rig):
    configure(rig, "set queue low resources_max.walltime=60")
    refusal = refusal_of(submit, rig, queue="low", resources=Resources(walltime_s=61))
    assert (refusal.reason, refusal.field) == (Reason.OUTSIDE_BOUNDS, "resources.walltime")
    assert refusal.facts["side"] == "max" and not refusal.temporary


def test_a_full_queue_refuses_only_for_now(rig):
    configure(rig, "set queue low max_queuable=1")
    submit(rig, queue="low")
    refusal = refusal_of(submit, rig, queue="low")
    assert refusal.reason is Reason.QUEUE_FULL and refusal.temporary


def test_a_waiting_job_is_modified(rig):
    job = submit(rig, held=True, resources=Resources(cores=2, walltime_s=60))
    modify(rig, job, name="refit", resources=Resources(slots=6), holds=(HoldKind.USER,))
    assert (job.request_group.request.slots, job.request_group.request.walltime_s) == (6, 60)
    assert (rig.engine.spec(job.number).name, rig.states(job.number)) == ("refit", "H")
    modify(rig, job, holds=())
    assert rig.states(job.number) == "R"


def test_a_running_job_takes_only_what_the_table_allows(rig):
    job = submit(rig, resources=Resources(walltime_s=60))
    modify(rig, job, priority=3, resources=Resources(walltime_s=30))
    assert rig.cluster.live_run(job.number, None).record.walltime_s == 30
    for fields, reason, field in [
        ({"account": "rich"}, Reason.JOB_IS_RUNNING, "account"),
        ({"resources": Resources(memory_bytes=GB)}, Reason.JOB_IS_RUNNING, "resources.mem"),
        ({"resources": Resources(walltime_s=90)}, Reason.NOT_PERMITTED, "resources.walltime"),
    ]:
        refusal = refusal_of(modify, rig, job, **fields)
        assert (refusal.reason, refusal.field) == (reason, field)

"""Forms that TORQUE, Maui and Moab accept mean here what they mean there."""

import pytest

from torsion.client.submit.submit_message import SubmitDraft
from torsion.model.resource_request import Chunk
from torsion.pbs import moab_extensions, refusals, resources
from torsion.pbs.errors import PbsError

MB, GB = 2**20, 2**30


def submitted(directive):
    """Returns the message for a script with this directive, and qsub's warnings."""
    script = f"#PBS {directive}\ntrue\n".encode()
    options, request = SubmitDraft(script, "job", [], [], ("#PBS",), []).request(None)
    return request | {"warnings": options.warnings}


def request_of(directive):
    """Returns what a script with this directive asks of the scheduler."""
    given = submitted(directive)
    asked = moab_extensions.extension_resources(given.get("extensions", ""))
    asked |= moab_extensions.plain_resources(given["resources"])
    with refusals.in_torque_words():
        return resources.to_request(resources.completed(resources.normalized(asked)))


REQUESTS = [
    ("-l nodes=4:compute#shared", {"chunks": (Chunk(4, names=("compute",)),)}),
    ("-l nodes=1:ppn=2+2#excl#big", {"chunks": (Chunk(1, 2, ("big",)), Chunk(2, 1, ("big",)))}),
    ("-l nodes=1:gpus=1:SHARED:reseterr", {"chunks": (Chunk(gpus=1),)}),
    ("-l nodes=1:ppn=1,gpus=4:shared", {"chunks": (Chunk(gpus=4),)}),
    ("-l gpus=1:exclusive_process:tesla", {"chunks": (Chunk(gpus=1, names=("tesla",)),)}),
    ("-l gres=gpus:2:shared", {"gpus": 2, "generic": ()}),
    ("-l procs=1,gpus=1", {"gpus": 1, "slots": 1}),
    ("-l select=1:ncpus=1:old=False", {"avoided": ("old",)}),
    ("-l select=1:old=f:k20=No:arch=linux", {"avoided": ("old", "k20"), "among": ()}),
    ("-l select=gpus=2+gpus=k20", {"gpus": 2}),
    ("-l procs=16,tpn=4", {"chunks": (Chunk(4, 4),), "spread": True}),
    ("-l nodes=5:big,tpn=2", {"chunks": (Chunk(2, 2, ("big",)), Chunk(1, 1, ("big",)))}),
    ("-l nodes=2:ppn=4 -W x=TPN:4", {"chunks": (Chunk(2, 4),), "spread": True}),
    ("-l procs=8,tpn=4+", {"chunks": (Chunk(2, 4, scattered=False),), "spread": False}),
    ("-l procs=8,tpn=4,gpus=1", {"chunks": (Chunk(2, 4, gpus=1),)}),
    ("-l tpn=3", {"chunks": (Chunk(1, 3),)}),
    ("-l mppwidth=24,mppnppn=12,mppmem=1gb", {"chunks": (Chunk(2, 12),), "memory_bytes": 24 * GB}),
    ("-l procs=3,naccesspolicy=singletask", {"chunks": (Chunk(3),), "exclusive": True}),
    ("-l mem=1gb,pmem=100mb", {"memory_bytes": GB}),
    ("-l nodes=1:ppn=4,mem=1gb,pmem=1gb", {"memory_bytes": 4 * GB}),
    ("-l nodes=1:ppn=2:mem=1mb,pmem=1gb", {"chunks": (Chunk(1, 2, memory_bytes=2 * GB),)}),
    ("-l ncpus=2 -W x=DMEM:256", {"memory_bytes": 512 * MB}),
    ("-l mem=4 GB", {"memory_bytes": 4 * GB}),
    ("-l feature=a|b:!old", {"among": (("a", "b"),), "avoided": ("old",)}),
    ("-W x=FEATURE:a,b", {"among": (("a",), ("b",))}),
    ("-W x=PARTITION:lena:tane", {"among": (("lena", "tane"),)}),
    ("-l partition=ALL,arch=linux,opsys=Linux,other=note", {"among": ()}),
    ("-l arch=ppc64", {"among": (("ppc64",),)}),
    ("-l hostlist=n[08-10]+m1^", {"among": (("n08", "n09", "n10", "m1"),)}),
    ("-W x=EXCLUDENODES:n[1,3],m1", {"avoided": ("n1", "n3", "m1")}),
    ("-l nodes=2,nodeset=ANYOF:FEATURE:a:b", {"among": (("a", "b"),)}),
    ("-l nodes=2 -W x=nmatchpolicy:EXACTNODE", {"spread": True}),
    ("-W x=FLAGS:ADVRES:course,DEDICATEDNODE", {"exclusive": True}),
    ("-W x=GRES:a@2:b -W x=GRES:c", {"generic": (("a", 2), ("b", 1), ("c", 1))}),
]


@pytest.mark.parametrize(("directive", "expected"), REQUESTS, ids=[case[0] for case in REQUESTS])
def test_what_a_directive_asks_of_the_nodes(directive, expected):
    request = request_of(directive)
    assert {name: getattr(request, name) for name in expected} == expected


def test_the_larger_of_vmem_and_pvmem_holds_too():
    assert request_of("-l ncpus=2,vmem=1gb,pvmem=1gb").process_limits.virtual_bytes == 2 * GB


@pytest.mark.parametrize(
    ("text", "name"), [("ADVRES:r.1", "r.1"), ("FLAGS:ADVRES:r.1", "r.1"), ("FLAGS:ADVRES", "*")]
)
def test_the_ways_to_name_a_reservation(text, name):
    assert moab_extensions.extension_resources(text) == {"advres": name}


@pytest.mark.parametrize(
    "value",
    [
        "a@far:/x,b@far:/k=v",
        r"\'a@far:/x,b@far:/k=v\'",
        "'a@far:/x,b@far:/k=v'",
        '"a@far:/x, b@far:/k=v"',
        "\"'a@far:/x,b@far:/k=v'\"",
        r"a@far:/x\,b@far:/k=v",
    ],
)
def test_a_list_of_staged_files_is_two_files_however_it_is_quoted(value):
    request = submitted(f"-W stagein={value} -W stageout={value},umask=022")
    files = [(b"a", "far", b"/x"), (b"b", "far", b"/k=v")]
    assert (request["stage_in"], request["stage_out"], request["umask"]) == (files, files, 0o022)


FIELDS = [
    ("-W stagein='a,1@far:/x,2'", "stage_in", [(b"a,1", "far", b"/x,2")]),
    ("-t 1 - 10 % 2", "array", "1-10%2"),
    ("-t 1 -10, 15", "array", "1-10,15"),
    ('-F a b "it\'s c"', "arguments", [b"a", b"b", b"it's c"]),
    ("-M a@example.org b@example.org", "mail_users", ["a@example.org", "b@example.org"]),
    ("-m b e", "mail_points", "be"),
    ("-W Job_Name=fit,Priority=5", "priority", 5),
    ("-W job_array_request=1-4", "array", "1-4"),
    ("-W x=depend:afterok:7", "depend", "afterok:7"),
    ("-W umask=077", "umask", 0o077),
    ("-W umask=77", "umask", 0o077),
    ("-W umask=63", "umask", 0o077),
    ("-W umask=0027", "umask", 0o027),
    ("-W umask=27", "umask", 0o027),
    ("-W umask=23", "umask", 0o027),
    ("-W umask=022", "umask", 0o022),
    ("-W umask=22", "umask", 0o022),
    ("-W umask=18", "umask", 0o022),
]


@pytest.mark.parametrize(("directive", "field", "value"), FIELDS, ids=[case[0] for case in FIELDS])
def test_no_part_of_a_value_is_lost(directive, field, value):
    request = submitted(directive)
    assert (request[field], request["warnings"]) == (value, [])


@pytest.mark.parametrize(
    ("directive", "cause"),
    [
        ("-v MSG=hello world", "'world' stands by itself"),
        ("-v L=a,not_set_here", "may be part of L's value"),
        ("-t 1 2", "a comma or a hyphen is missing"),
        ("-l walltime=2 hours", "HH:MM:SS"),
        ("-W depend=afterok:1 2", "'2' stands by itself"),
        ("-W umask=44", "could be octal or decimal"),
        ("-l nodes=2,tpn=8", "more than all 2 of its slots"),
        ("-l nodes=2:ppn=2:gpus=1,tpn=4", "they disagree"),
        ("-l nodes=2,nodeset=ONEOF:FEATURE:a:b", "name one"),
        ("-l hostlist=n[1-999999999]", "at most 10000"),
        ("-W x=FLAGS:PREEMPTOR", "'PREEMPTOR' is not one of"),
    ],
)
def test_what_could_be_misread_is_refused(directive, cause):
    with pytest.raises(PbsError, match=cause):
        request_of(directive)

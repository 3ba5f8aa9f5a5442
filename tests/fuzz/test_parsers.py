"""Every parser either reads its input or refuses it with an error of its own, and never hangs."""

import re
from functools import partial

import pytest

from tests.fuzz import samples
from tests.fuzz.mutation import SCALE, garbled_bytes, garbled_text, oversized_versions, random_for
from torsion.client.submit.submit_message import SubmitDraft
from torsion.pbs import (
    array_spec,
    checkpoint_spec,
    depend,
    ids,
    moab_extensions,
    qmgr_parser,
    resources,
)
from torsion.pbs.directives import clean_script
from torsion.pbs.errors import PbsError
from torsion.pbs.migration import site_files
from torsion.pbs.migration.torque_cfg import parse_site_config
from torsion.protocol import addresses
from torsion.protocol.framing import FrameError, FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.protocol.streams import xauthority
from torsion.scheduler.config import validate
from torsion.scheduler.config.unknown_names import Inventory
from torsion.shepherd import journal
from torsion.simulator import workload_logs

# These are Python's own error messages, which do not tell a user what to fix.
UNHELPFUL = re.compile(
    "invalid literal|Exceeds the limit|cannot convert|could not convert|values to unpack"
    "|substring not found|codec can't|embedded null|is not in list|arg is an empty"
)


def read_script(text):
    script = clean_script(text.encode(), [])
    return SubmitDraft(script, "job", [], [], ("#PBS",), []).request(None)


def read_resource(name, text):
    return resources.to_request(resources.completed(resources.normalized({name: text})))


def read_site_file(text):
    kind = site_files.kind_of(text)
    return list(site_files.steps(kind, text)) if kind else None


def read_qmgr_input(text):
    return [qmgr_parser.parse_command(command) for _, command in qmgr_parser.split_commands(text)]


PARSERS = {
    "script": (read_script, samples.SCRIPTS),
    "id": (lambda text: ids.parse_id(ids.split_range(text)[0], "head"), samples.JOB_IDS[:5]),
    "array": (array_spec.parse_array, samples.ARRAYS[:3]),
    "depend": (lambda text: depend.parse_depend(text, "head"), samples.DEPENDS),
    "checkpoint": (checkpoint_spec.parse_options, samples.CHECKPOINTS),
    "extension": (moab_extensions.extension_resources, samples.EXTENSIONS),
    **{name: (partial(read_resource, name), texts) for name, texts in samples.RESOURCES.items()},
    "qmgr": (read_qmgr_input, samples.QMGR),
    "dump": (read_site_file, samples.DUMPS),
    "nodes file": (read_site_file, samples.NODES_FILES),
    "mom's config": (read_site_file, samples.MOM_CONFIGS),
    "torque.cfg": (lambda text: parse_site_config(text.encode()), ["SUBMITFILTER /bin/f\n# x\n"]),
    "maui.cfg": (lambda text: validate.load(text, "maui.cfg", Inventory()), samples.POLICIES),
    "swf": (lambda text: workload_logs.read_swf(text.splitlines()), samples.SWF),
    "accounting": (
        lambda text: workload_logs.read_accounting(text.splitlines()),
        samples.ACCOUNTING,
    ),
    "address": (addresses.parse_address, ["head:15001", "[::1]:9", ":0"]),
    "token": (addresses.parse_token, [addresses.JoinToken(["a:1"], bytes(32), bytes(20)).text()]),
}


def check(parse, text):
    try:
        parse(text)
    except (PbsError, ValueError) as error:
        assert str(error) and not UNHELPFUL.search(str(error)[:200]), ascii(text[:300])
    except Exception as error:
        error.add_note(ascii(text[:300]))
        raise


@pytest.mark.parametrize("name", PARSERS)
def test_garbled_text_is_read_or_refused(name):
    parse, texts = PARSERS[name]
    random = random_for(name)
    for text in texts:
        parse(text)
    for _ in range(int(300 * SCALE)):
        check(parse, garbled_text(random, texts))


@pytest.mark.parametrize("name", [name for name in PARSERS if name not in ("swf", "accounting")])
def test_oversized_text_is_read_or_refused(name):
    """At this size, a parser whose work grows with the square would run into the tests' timeout."""
    parse, texts = PARSERS[name]
    random = random_for(name)
    cases = [case for text in texts for case in oversized_versions(text, 100_000)]
    for case in random.sample(cases, min(len(cases), int(4 * SCALE))):
        check(parse, case)


def test_garbled_binary_formats_are_read_or_refused(tmp_path):
    random, record = random_for("binary"), ["ended", [0, "note", -4, {b"k": 1.5}, None, True]]
    cookie = b"\1\0" + b"".join(
        len(field).to_bytes(2) + field for field in (b"h", b"0", b"MIT", bytes(16))
    )
    for _ in range(int(1000 * SCALE)):
        check(unpack, garbled_bytes(random, pack(record)))
        assert len(list(xauthority.entries(garbled_bytes(random, cookie * 2)))) < 2000
        damage = garbled_bytes(random, frame(pack(record)) * 2)
        try:
            assert sum(map(len, FrameReader().feed(damage))) <= len(damage)
        except FrameError as error:
            assert "exceeds" in str(error)
        path = str(tmp_path / "journal")
        journal.rewrite(path, {"claim": 7})
        with open(path, "ab") as file:
            file.write(damage)
        assert journal.read(path).records == {"claim": 7}

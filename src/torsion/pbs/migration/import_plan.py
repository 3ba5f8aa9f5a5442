"""All of a TORQUE site's files together, as one series of qmgr commands."""

from collections.abc import Mapping
from typing import NamedTuple

from torsion.pbs.migration import site_files
from torsion.pbs.migration.site_files import DUMP, MOM_CONFIG, NODES, on_server
from torsion.pbs.qmgr_parser import QmgrCommand

# Where TORQUE's defaults differ from Torsion's.
_TORQUES_DEFAULTS = {"query_other_jobs": "False"}
_IN_EVERY_DUMP = ("default_queue", "mail_from", "next_job_number", "scheduling")


class ImportPlan(NamedTuple):
    """Steps and remarks each come with their place in the files."""

    steps: list[tuple[str, QmgrCommand]]
    remarks: list[tuple[str, str]]
    defaults: list[tuple[str, str]]  # Those of TORQUE's that are among the steps.


def plan(files: Mapping[str, list[tuple[str, str]]]) -> ImportPlan:
    """`files` has each kind's texts with their sources."""
    slots = site_files.default_slots(text for text, _ in files.get(DUMP, ()))
    found = ImportPlan([], [], [])
    of_moms: dict[str, tuple[str, str]] = {}
    for kind in (DUMP, NODES, MOM_CONFIG):
        for text, source in files.get(kind, ()):
            for line, command, remark in site_files.steps(kind, text, slots):
                place = f"{source}, line {line}"
                if command is None:
                    found.remarks.append((place, remark))
                    continue
                if kind == MOM_CONFIG:
                    command = _beside_other_moms(found, of_moms, place, command)
                found.steps.append((place, command))
    if any(map(_is_of_whole_dump, (command for _, command in found.steps))):
        _add_defaults(found)
    found.steps.sort(key=lambda step: not _declares(step[1]))
    return found


def _beside_other_moms(
    found: ImportPlan, earlier: dict[str, tuple[str, str]], place: str, command: QmgrCommand
) -> QmgrCommand:
    ((name, operator, value),) = command.assignments
    if operator == "+=" and name not in earlier:
        command = on_server(name, value)  # Or an earlier import's entries would stay ahead.
    elif operator == "=" and name in earlier and earlier[name][1] != value:
        remark = f"left out {name} = {earlier[name][1]}: {place} sets it too, for all nodes"
        found.remarks.append((earlier[name][0], remark))
    earlier[name] = (place, value)
    return command


def _add_defaults(found: ImportPlan) -> None:
    given = {_attribute(it) for _, it in found.steps if it.kind == "server"}
    found.defaults.extend(it for it in _TORQUES_DEFAULTS.items() if it[0] not in given)
    found.steps.extend(("TORQUE's default", on_server(*it)) for it in found.defaults)


def _is_of_whole_dump(command: QmgrCommand) -> bool:
    """A few lines, or the nodes alone, say nothing about what the site left at its default."""
    return command[:2] == ("create", "queue") or _attribute(command) in _IN_EVERY_DUMP


def _declares(command: QmgrCommand) -> bool:
    """Whether other lines may depend on it. TORQUE prints the queues before the server."""
    return command.verb == "create" or _attribute(command) == "extra_resc"


def _attribute(command: QmgrCommand) -> str:
    return "".join(it.attribute.lower() for it in command.assignments)

"""Combining all of a TORQUE site's files into one series of qmgr commands."""

from collections.abc import Mapping
from typing import NamedTuple

from torsion.pbs.migration import site_files
from torsion.pbs.migration.site_files import DUMP, MOM_CONFIG, NODES, set_on_server
from torsion.pbs.qmgr_parser import QmgrCommand

# The settings whose default in TORQUE differs from Torsion's.
_TORQUE_DEFAULTS = {"query_other_jobs": "False"}
_IN_EVERY_DUMP = ("default_queue", "mail_from", "next_job_number", "scheduling")


class ImportPlan(NamedTuple):
    """What an import will do. Each step and remark comes after its place in the site's files."""

    steps: list[tuple[str, QmgrCommand]]
    remarks: list[tuple[str, str]]
    defaults: list[tuple[str, str]]  # TORQUE's defaults that are among the steps, with values.


def plan(files: Mapping[str, list[tuple[str, str]]]) -> ImportPlan:
    """`files` has the text and the source of each file, by kind."""
    slots = site_files.default_slots(text for text, _ in files.get(DUMP, ()))
    result = ImportPlan([], [], [])
    mom_settings: dict[str, tuple[str, str]] = {}
    for kind in (DUMP, NODES, MOM_CONFIG):
        for text, source in files.get(kind, ()):
            for line, command, remark in site_files.steps(kind, text, slots):
                place = f"{source}, line {line}"
                if command is None:
                    result.remarks.append((place, remark))
                    continue
                if kind == MOM_CONFIG:
                    command = _merge_mom_setting(result, mom_settings, place, command)
                result.steps.append((place, command))
    if any(_shows_a_whole_dump(command) for _, command in result.steps):
        _add_torque_defaults(result)
    result.steps.sort(key=lambda step: not _must_come_first(step[1]))
    return result


def _merge_mom_setting(
    result: ImportPlan, earlier: dict[str, tuple[str, str]], place: str, command: QmgrCommand
) -> QmgrCommand:
    """Returns the command for one node's setting, which becomes a setting of the whole cluster.

    `earlier` has the place and value of each such setting so far, and this one is added to it.
    """
    ((name, operator, value),) = command.assignments
    if operator == "+=" and name not in earlier:
        # The list starts afresh, or an earlier import's entries would stay ahead of these.
        command = set_on_server(name, value)
    elif operator == "=" and name in earlier:
        earlier_place, earlier_value = earlier[name]
        if earlier_value != value:
            remark = f"left out {name} = {earlier_value}: {place} sets it too, for all nodes"
            result.remarks.append((earlier_place, remark))
    earlier[name] = (place, value)
    return command


def _add_torque_defaults(result: ImportPlan) -> None:
    given = {_attribute_of(command) for _, command in result.steps if command.kind == "server"}
    for name, value in _TORQUE_DEFAULTS.items():
        if name not in given:
            result.defaults.append((name, value))
            result.steps.append(("TORQUE's default", set_on_server(name, value)))


def _shows_a_whole_dump(command: QmgrCommand) -> bool:
    """Only a whole `print server` tells which settings the site left at their defaults."""
    is_new_queue = (command.verb, command.kind) == ("create", "queue")
    return is_new_queue or _attribute_of(command) in _IN_EVERY_DUMP


def _must_come_first(command: QmgrCommand) -> bool:
    """Whether other commands may depend on this one. TORQUE prints the queues before the server."""
    return command.verb == "create" or _attribute_of(command) == "extra_resc"


def _attribute_of(command: QmgrCommand) -> str:
    """An imported command has one assignment at most."""
    return command.assignments[0].attribute.lower() if command.assignments else ""

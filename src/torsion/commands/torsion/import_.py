"""`torsion import`: take over a TORQUE site's settings, job numbers and past usage."""

from __future__ import annotations

import io
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

from torsion.client.session import Session
from torsion.commands.common import log_files
from torsion.commands.common.policy_files import append_includes, source_name
from torsion.commands.torsion.import_usage import PastUsage
from torsion.commands.torsion.support.messages import warn
from torsion.pbs.bounded_input import MEGABYTE, InputTooLarge, read_all
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.pbs.migration import import_plan, site_files
from torsion.pbs.qmgr_parser import QmgrCommand
from torsion.pbs.text_encoding import is_utf16, to_utf8
from torsion.scheduler.config import maui_parser
from torsion.simulator import workload_logs

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import DoneDict
    from torsion.protocol.request_dicts import ImportDict, ManageDict

_MAUI_CFG = "maui.cfg"  # A kind of file, beside those that `site_files` knows.
_SAMPLE_LINES = 10
_SAMPLE_BYTES = 2**16
_TAR_MAGIC_OFFSET = 257
_MAX_SETTINGS_BYTES = 16 * MEGABYTE  # `print node` takes about 1 kB for each node.


def main(arguments: Namespace) -> int:
    session = Session()
    site = _Site()
    path_by_real_path = {os.path.realpath(path): path for path in arguments.files}
    for path in path_by_real_path.values():
        site.read(path)
    policy_sources = [source for _, source in site.files[_MAUI_CFG]]
    if len(policy_sources) > 1:
        first, second, *_ = policy_sources
        raise PbsError(1, f"{first} and {second} are both a maui.cfg; name one")
    plan = import_plan.plan(site.files)
    reply: DoneDict = session.ask(_request(site, plan.steps, dry_run=arguments.dry_run))
    for warning in (*_merged_remarks(plan.remarks), *site.warnings(), *reply["warnings"]):
        warn(warning)
    defaults = [f"{name} = {value}, as TORQUE has by default" for name, value in plan.defaults]
    for result in [*reply["results"], *defaults] or ["nothing"]:
        print("would import" if arguments.dry_run else "imported", result)
    return 0


class _Site:
    """Reads a TORQUE site's files, and tells their kinds apart by their contents."""

    def __init__(self) -> None:
        # By kind, each file's text and its name for messages. Accounting records are not kept.
        self.files: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.past_usage = PastUsage()
        self._skipped_paths: list[str] = []

    def read(self, path: str, *, is_log: bool = False) -> None:
        """Reads a file or a directory. `is_log` says that a file is named as an accounting log."""
        try:
            if path != "-" and os.path.isdir(path):
                self._read_directory(path)
                return
            with (
                open(0 if path == "-" else path, "rb") as file,
                log_files.decompressed(file) as stream,
            ):
                self._read_stream(stream, path, is_log=is_log)
        except (ValueError, InputTooLarge) as error:
            raise PbsError(1, f"cannot import {path}, so nothing was changed", str(error)) from None

    def warnings(self) -> Iterator[str]:
        if self._skipped_paths:
            yield log_files.skipped_files_warning(self._skipped_paths)
        for reason, count in self.past_usage.dropped.items():
            yield f"left out {counted(count, 'record')} {reason}"

    def _read_directory(self, path: str) -> None:
        daily_paths, other_paths = log_files.find_daily_files(path)
        nodes_path = os.path.join(path, "nodes")
        if nodes_path in other_paths:  # The directory is TORQUE's server_priv.
            other_paths.remove(nodes_path)
            self.read(nodes_path)
        self._skipped_paths += other_paths
        for daily_path in daily_paths:
            self.read(daily_path, is_log=True)

    def _read_stream(self, stream: BinaryIO, path: str, *, is_log: bool) -> None:
        # The stream may be a pipe, so it is only ever read forwards.
        sample = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
        if sample.startswith(b"ustar", _TAR_MAGIC_OFFSET):
            raise ValueError("it is a tar archive; unpack it first")
        sample_lines = list(log_files.stream_lines(io.BytesIO(sample), "it"))
        file_name = os.path.basename(path)
        if not sample_lines and file_name.partition(".")[0].isdigit():
            is_log = True  # A day without jobs leaves an empty file.
        if (is_log and not is_utf16(sample)) or _are_accounting_records(sample_lines):
            self.past_usage.add_records(chain(sample_lines, log_files.stream_lines(stream, "it")))
            return
        rest = read_all(stream, _MAX_SETTINGS_BYTES, "it is not accounting records, and")
        text = to_utf8(sample + rest).decode(errors="replace")
        lines = text.splitlines()
        if _are_accounting_records(lines):  # They were in UTF-16.
            self.past_usage.add_records(lines)
            return
        kind = _settings_kind(text, file_name)
        if kind == _MAUI_CFG:
            text = append_includes(text, path)
        self.files[kind].append((text, source_name(path)))


def _are_accounting_records(lines: list[str]) -> bool:
    return any(map(workload_logs.is_accounting, lines[:_SAMPLE_LINES]))


def _settings_kind(text: str, file_name: str) -> str:
    """Returns which kind of settings file the text is, or raises ValueError."""
    if "\0" in text:
        raise ValueError("it is not text")
    if site_files.is_empty(text):
        raise ValueError("it is empty, or has only comments")
    if site_files.is_listing(text):
        raise ValueError("it is a listing; give what `qmgr -c 'print server'` or `print node` says")
    if kind := site_files.kind_of(text):
        return kind
    if maui_parser.read(text, "").recognised:
        return _MAUI_CFG
    if site_files.lists_hosts(text, file_name):
        return site_files.NODES
    raise ValueError(
        "it is not qmgr's output, mom_priv/config, maui.cfg or accounting records; if it is a nodes"
        " file, call it `nodes`, or give one node its np="
    )


def _request(site: _Site, steps: list[tuple[str, QmgrCommand]], *, dry_run: bool) -> ImportDict:
    request: ImportDict = {
        "type": "import",
        "trial": dry_run,
        "steps": [(place, _manage_request(command)) for place, command in steps],
    }
    for text, source in site.files[_MAUI_CFG]:
        request["policy"] = {"type": "configure", "verb": "load", "text": text, "source": source}
    if site.past_usage.has_records:
        request["next_job_number"] = site.past_usage.next_job_number
        request["usage"] = site.past_usage.hourly_usage()
    return request


def _manage_request(command: QmgrCommand) -> ManageDict:
    return {
        "type": "manage",
        "verb": command.verb,
        "kind": command.kind,
        "names": command.names,
        "assignments": command.assignments,
    }


def _merged_remarks(remarks: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Gives each remark once, because qmgr's output has the same lines for each of its nodes."""
    places_by_text = defaultdict(list)
    for place, text in remarks:
        places_by_text[text].append(place)
    for text, (first_place, *other_places) in places_by_text.items():
        more = f" and {len(other_places)} more" if other_places else ""
        yield f"{first_place}{more}: {text}"

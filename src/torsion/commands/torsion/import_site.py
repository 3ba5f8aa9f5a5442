"""torsion import: a TORQUE site's settings, job numbers and past usage."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from torsion.client.session import Session
from torsion.commands.common.command import say
from torsion.commands.common.log_files import days_in, describe_others, lines_in, unpacked
from torsion.commands.torsion.import_usage import PastUsage
from torsion.commands.torsion.policy import source_of, with_includes
from torsion.pbs.bounded_input import MEGABYTE, InputTooLarge, read_all
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.pbs.migration import import_plan, site_files
from torsion.pbs.text_encoding import is_utf16, to_utf8
from torsion.scheduler.config import maui_parser
from torsion.simulator import workload_logs

_MAUI = "maui.cfg"
_LINES_SAMPLED = 10
_SAMPLE_BYTES = 2**16
_TAR_MAGIC_AT = 257
_LARGEST_BYTES = 16 * MEGABYTE  # `print node` takes about 1 kB for each node.


def take_over(session: Session, paths: list[str], *, trial: bool) -> int:
    site = _Site()
    for path in {os.path.realpath(it): it for it in paths}.values():
        site.read(path)
    if len(policies := site.files[_MAUI]) > 1:
        raise PbsError(1, f"{policies[0][1]} and {policies[1][1]} are both a maui.cfg; name one")
    plan = import_plan.plan(site.files)
    request: dict[str, Any] = {"type": "import", "trial": trial}
    request["steps"] = [(place, {"type": "manage", **it._asdict()}) for place, it in plan.steps]
    for text, source in policies:
        request["policy"] = {"type": "configure", "verb": "load", "text": text, "source": source}
    if site.past.is_known:
        request |= {"next_job_number": site.past.next_job_number, "usage": site.past.usage()}
    reply = session.ask(request)
    for warning in (*_folded(plan.remarks), *site.remarks(), *reply["warnings"]):
        say("torsion", f"warning: {warning}")
    defaults = [f"{name} = {value}, as TORQUE has by default" for name, value in plan.defaults]
    for result in [*reply["results"], *defaults] or ["nothing"]:
        print("would import" if trial else "imported", result)
    return 0


class _Site:
    def __init__(self) -> None:
        self.files: dict[str, list[tuple[str, str]]] = defaultdict(list)  # Texts and sources.
        self.past = PastUsage()
        self._passed_over: list[str] = []

    def read(self, path: str, *, is_log: bool = False) -> None:
        try:
            if path != "-" and os.path.isdir(path):
                days, others = days_in(path)
                if (nodes := os.path.join(path, "nodes")) in others:  # It is server_priv.
                    others.remove(nodes)
                    self.read(nodes)
                self._passed_over += others
                for day in days:
                    self.read(day, is_log=True)
                return
            with open(0 if path == "-" else path, "rb") as raw, unpacked(raw) as stream:
                self._take(stream, path, is_log=is_log)
        except (ValueError, InputTooLarge) as error:
            raise PbsError(1, f"cannot import {path}, so nothing was changed", str(error)) from None

    def remarks(self) -> Iterator[str]:
        if self._passed_over:
            yield describe_others(self._passed_over)
        for why, count in self.past.dropped.items():
            yield f"left out {counted(count, 'record')} {why}"

    def _take(self, stream: BinaryIO, path: str, *, is_log: bool) -> None:
        """It reads forwards only, for the stream may be a pipe."""
        start = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
        if start.startswith(b"ustar", _TAR_MAGIC_AT):
            raise ValueError("it is a tar archive; unpack it first")
        first, name = list(lines_in(io.BytesIO(start), "it")), os.path.basename(path)
        # A day without jobs leaves an empty file.
        is_log = is_log or (not first and name.partition(".")[0].isdigit())
        if (is_log and not is_utf16(start)) or _are_records(first):
            self.past.take(chain(first, lines_in(stream, "it")))
            return
        rest = read_all(stream, _LARGEST_BYTES, "it is not accounting records, and")
        text = to_utf8(start + rest).decode(errors="replace")
        if _are_records(lines := text.splitlines()):
            self.past.take(lines)
        else:
            kind = _kind_of(text, name)
            whole = with_includes(text, path) if kind == _MAUI else text
            self.files[kind].append((whole, source_of(path)))


def _are_records(lines: list[str]) -> bool:
    return any(map(workload_logs.is_accounting, lines[:_LINES_SAMPLED]))


def _kind_of(text: str, name: str) -> str:
    if "\0" in text:
        raise ValueError("it is not text")
    if site_files.is_empty(text):
        raise ValueError("it is empty, or has only comments")
    if site_files.is_listing(text):
        raise ValueError("it is a listing; give what `qmgr -c 'print server'` or `print node` says")
    if kind := site_files.kind_of(text):
        return kind
    if maui_parser.read(text, "").recognised:
        return _MAUI
    if site_files.lists_hosts(text, name):
        return site_files.NODES
    raise ValueError(
        "it is not qmgr's output, mom_priv/config, maui.cfg or accounting records; if it is a nodes"
        " file, call it `nodes`, or give one node its np="
    )


def _folded(remarks: Iterable[tuple[str, str]]) -> Iterator[str]:
    """A dump has the same lines for each of its nodes."""
    places = defaultdict(list)
    for place, text in remarks:
        places[text].append(place)
    for text, (first, *others) in places.items():
        yield f"{first}{f' and {len(others)} more' * bool(others)}: {text}"

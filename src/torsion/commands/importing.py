"""torsion import: a TORQUE site's settings, job numbers and past usage."""

import gzip
import os
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torsion.client.thin import Session
from torsion.commands.command import say
from torsion.commands.log_files import days_in, lines_of
from torsion.commands.policy import read_file
from torsion.pbs import site_files
from torsion.pbs.errors import PbsError
from torsion.pbs.qmgr import Command
from torsion.pbs.text import counted
from torsion.scheduler import traces
from torsion.scheduler.config import language

_MAUI = "maui.cfg"
_LINES_SAMPLED = 10
_HOUR_S = 3600
_LONGEST_MEMORY_S = 400 * 24 * _HOUR_S


def take_over(session: Session, paths: list[str], *, trial: bool) -> int:
    files, logs = _sorted_out(paths)
    request: dict[str, Any] = {"type": "import", "trial": trial, "steps": []}
    left_out = []
    if site_files.DUMP in files:
        request["steps"] += (
            _step("TORQUE's default", site_files.on_server(*setting))
            for setting in site_files.TORQUES_DEFAULTS.items()
        )
    for kind in (site_files.DUMP, site_files.NODES, site_files.MOM_CONFIG):
        for text, source in files.get(kind, ()):
            for line, command, why_not in site_files.steps(kind, text):
                if command:
                    request["steps"].append(_step(f"{source}, line {line}", command))
                else:
                    left_out.append(f"{source}, line {line}: left out {why_not}")
    for text, source in files.get(_MAUI, ()):
        request["policy"] = {"type": "configure", "verb": "load", "text": text, "source": source}
    if logs:
        past = _Past(logs)
        request |= {"next_job_number": past.next_job_number, "usage": past.usage()}
        left_out += (f"left out {counted(n, 'record')} {why}" for why, n in past.dropped.items())
    reply = session.ask(request)
    for warning in (*left_out, *reply["warnings"]):
        say("torsion", f"warning: {warning}")
    for result in reply["results"] or ["nothing"]:
        print("would import" if trial else "imported", result)
    return 0


def _sorted_out(paths: list[str]) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    """Each kind's texts with their sources, and the accounting files."""
    files: dict[str, list[tuple[str, str]]] = {}
    logs: list[str] = []
    for path in dict.fromkeys(paths):
        try:
            if os.path.isdir(path):
                logs += days_in(path)
            elif os.path.isfile(path) and _is_log(path):
                logs.append(path)
            else:
                text, source = read_file(path)
                files.setdefault(_kind_of(text), []).append((text, source))
        except ValueError as error:
            raise PbsError(1, f"cannot import {path}, so nothing was changed", str(error)) from None
    if len(policies := files.get(_MAUI, [])) > 1:
        raise PbsError(1, f"{policies[0][1]} and {policies[1][1]} are both a maui.cfg; name one")
    return files, list(dict.fromkeys(map(os.path.realpath, logs)))


def _is_log(path: str) -> bool:
    first = list(islice(_lines([path]), _LINES_SAMPLED))
    # A day without jobs leaves an empty file.
    return any(map(traces.is_accounting, first)) if first else os.path.basename(path).isdigit()


def _kind_of(text: str) -> str:
    if kind := site_files.kind_of(text):
        return kind
    if language.read(text, "").recognised:
        return _MAUI
    if site_files.lists_hosts(text):
        return site_files.NODES
    raise ValueError(
        "it is not qmgr's output, a nodes file, mom_priv/config, maui.cfg or accounting records"
    )


def _step(place: str, command: Command) -> tuple[str, dict[str, object]]:
    return place, {"type": "manage", **command._asdict()}


def _lines(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        try:
            yield from lines_of(path)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise PbsError(1, f"cannot import {path}, so nothing was changed", str(error)) from None


class _Past:
    def __init__(self, paths: list[str]) -> None:
        self.next_job_number = 0
        trace = traces.read_accounting(self._numbered(_lines(paths)), as_they_ran=True)
        self._jobs, self.dropped = trace.jobs, trace.dropped

    def usage(self) -> list[tuple[tuple[str, ...], list[tuple[int, int]]]]:
        """Slot-seconds by credentials, then by the hour in which they were used."""
        hours: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
        now = int(time.time())
        for began_at, run_s, shape in self._jobs:
            since, until = max(began_at, now - _LONGEST_MEMORY_S), min(began_at + run_s, now)
            used = hours[shape.user, shape.group, shape.account, shape.queue]
            for hour in range(since - since % _HOUR_S, until if since < until else 0, _HOUR_S):
                used[hour] += shape.request.slots * (min(until, hour + _HOUR_S) - max(since, hour))
        return [(names, list(used.items())) for names, used in hours.items()]

    def _numbered(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self.next_job_number = max(self.next_job_number, traces.job_number(line) + 1)
            yield line

"""A cluster in this process: the real commands, talking to the real rules on a rig.

It has the methods of a real `Cluster` for commands, so a test reads the same on both. Nothing
happens between two calls. The clock moves only in `wait`, and no script is run: a script that is
`true`, `false`, `exit N` or `exit $PBS_ARRAYID` ends at once with that status, and any other runs
until the test calls `end` or deletes the job.
"""

import copy
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, chdir, contextmanager
from unittest.mock import Mock, patch

import msgspec
import pytest

from tests.support.cluster import ClusterOwner
from tests.support.forked_commands import memory_file, read_from_start
from tests.support.rig import Rig
from tests.support.shell import HOST, number_of
from torsion import Client
from torsion.daemon.own_user import own_account
from torsion.model.job import SERVER_HOST
from torsion.model.run import Ending, RunEnd, Usage
from torsion.pbs.errors import PbsError
from torsion.protocol import requests, unix_socket
from torsion.protocol.framing import FrameReader, frame
from torsion.protocol.replies import Problem
from torsion.rules import permissions
from torsion.server.accounting import Accounting
from torsion.server.queries.cluster_summary import ClusterInfo
from torsion.server.queries.router import AnswerNotReady, QueryRouter
from torsion.server.utilisation_history import UtilisationHistory

OWNER = own_account()
decode_envelope = msgspec.msgpack.Decoder(requests.Envelope).decode
decode_request = msgspec.msgpack.Decoder(requests.Request).decode


class RigCluster(ClusterOwner):
    def __init__(self, directory, nodes=None):
        """`nodes` maps each node's name to its size, as for `Rig`. The default is this host."""
        super().__init__(directory)
        self.rig = Rig(nodes or {HOST: 4}, server_name=HOST, queues={})
        self.rig.immediate_end = self._end_of_trivial_script
        self._server = RigServer(self.rig, self.paths)
        self._server.settle()
        self._user = (OWNER.user, OWNER.uid, (OWNER.group,))

    def login(self, user, uid, *other_groups):
        """Returns another user's shell on this cluster. That user has no special rights."""
        shell = copy.copy(self)
        shell._user = (user, uid, (user, *other_groups))
        return shell

    @property
    def now(self):
        return self.rig.now.wall

    def call(self, method, *arguments, **options):
        """Calls a method of the Python API as this shell's user. An iterator becomes a list."""
        with (
            patch.object(unix_socket, "connect", lambda *_: RigSocket(self._server, self._user)),
            patch("time.time", lambda: self.now),
            Client(self.home) as client,
        ):
            result = getattr(client, method)(*arguments, **options)
            return list(result) if isinstance(result, Iterator) else result

    def wait(self, seconds):
        self.rig.wait(seconds)
        self._server.settle()

    def restart(self):
        """Drops all that the server has in memory, as a crash does, and loads the store."""
        self.rig.restart()
        self._server.settle()

    def end(self, *job_ids, status=0, usage=None):
        """Ends the runs of these jobs or elements."""
        for job_id in job_ids:
            element = re.match(r"\d+\[(\d+)\]", job_id)
            self.rig.end(number_of(job_id), element and int(element[1]), status, usage)
        self._server.settle()

    def end_all(self):
        """Ends every run with success, and those that start as a result, until none is left."""
        while running := self.ok("qselect", "-s", "R").split():
            self.end(*running)

    def end_at_once(self, status_of):
        """Ends each later run as it starts, unless `status_of` gives None for its start order."""

        def immediate_end(node, order):
            status = status_of(order)
            return None if status is None else RunEnd(Ending.FINISHED, "", status, usage=Usage())

        self.rig.immediate_end = immediate_end

    def finished(self, job_id):
        """Returns the attributes of a job that must be complete."""
        job = self.job(job_id)
        assert job["job_state"] == "C", job
        return job

    def _end_of_trivial_script(self, node, order):
        last_line = self.rig.engine.body(order.run.number).script.decode().strip().split("\n")[-1]
        statuses = {"true": 0, "false": 1, "exit $PBS_ARRAYID": order.element}
        if re.fullmatch(r"exit \d+", last_line):
            statuses[last_line] = int(last_line.removeprefix("exit "))
        if last_line not in statuses:
            return None
        return RunEnd(Ending.FINISHED, "", statuses[last_line], usage=Usage())

    def _execute(self, words, stdin, options):
        command = importlib.import_module(f"torsion.commands.{words[0]}")
        variables = self.variables | options.pop("env", {})
        assert not options, f"a command on the rig cannot take {options}"
        with (
            chdir(self.work),
            patch.dict(os.environ, variables, clear=True),
            patch.object(sys, "argv", [os.fsdecode(word) for word in words]),
            patch.object(unix_socket, "connect", lambda *_: RigSocket(self._server, self._user)),
            patch("time.time", lambda: self.now),
            patch("os._exit", sys.exit),
            standard_streams(stdin) as (output, errors),
        ):
            with pytest.raises(SystemExit) as system_exit:
                command.run()
            printed = read_from_start(output), read_from_start(errors)
        return subprocess.CompletedProcess(words, system_exit.value.code or 0, *printed)


class RigServer:
    """Answers requests as pbs_server does. It also stands in for the commit pipeline."""

    refusal_reason = ""

    def __init__(self, rig, paths):
        self._rig, self.store = rig, rig.store
        discarded_log = Mock()
        self._accounting = Accounting(self, paths.accounting, discarded_log, "")
        self.utilisation = UtilisationHistory(self)
        info = ClusterInfo(self, self.utilisation, lambda: (1, 1000))
        self._queries = QueryRouter(self, info, lambda: None)

    @property
    def engine(self):
        return self._rig.engine

    def save_cursor(self, name, cursor):
        self.engine.save_cursor(name, cursor)
        return True

    def findings(self):
        return self._accounting.findings()

    def answer(self, user, envelope):
        request = decode_request(envelope.request)
        caller = permissions.caller_of(self.engine.cluster.server, *user, SERVER_HOST, OWNER.uid)
        if isinstance(request, requests.ReadOutput):
            return Problem(1, "a rig has no files")
        if isinstance(request, requests.Query):
            return self._query(caller, request)
        self.engine.take_request(0, caller, envelope.request_id, request, self._rig.now)
        (reply,) = self._rig.commit()
        self.settle()
        return reply

    def settle(self):
        """Ends the runs that have an order to stop, and writes the accounting files."""
        self.utilisation.capacity.tick(self._rig.now.wall)
        self._rig.settle()
        while self._accounting.catch_up():
            pass

    def _query(self, caller, request):
        try:
            reply = self._queries.answer(caller, request, ([], b""))
            while isinstance(reply, Generator):
                next(reply)
        except StopIteration as finished:
            reply = finished.value
        except PbsError as error:
            reply = Problem(error.code, error.text, error.cause)
        if isinstance(reply, AnswerNotReady):
            pytest.fail(f"the command would wait for ever, because nothing happens: {request}")
        return reply


class RigSocket:
    """A command's connection, on which each request is answered as soon as it is sent."""

    def __init__(self, server, user):
        self._server, self._user = server, user
        self._reader, self._replies = FrameReader(), b""

    def sendall(self, data):
        for payload in self._reader.feed(data):
            reply = self._server.answer(self._user, decode_envelope(payload))
            self._replies += frame(msgspec.msgpack.encode(reply))

    def recv(self, size):
        data, self._replies = self._replies[:size], self._replies[size:]
        return data

    def close(self):
        pass


@contextmanager
def standard_streams(stdin):
    """Redirects the descriptors as well, for the programs that a command starts."""
    with ExitStack() as undo:
        files = [undo.enter_context(memory_file(text)) for text in (stdin, "", "")]
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            original = os.dup(number)
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, number)
            os.dup2(files[number].fileno(), number)
            undo.enter_context(patch.object(sys, name, files[number]))
        sys.stderr.reconfigure(errors="backslashreplace", line_buffering=True)
        yield files[1:]

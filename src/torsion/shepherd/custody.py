"""A shepherd's life: one run after another, each from its order to its journalled end.

It tends a run itself where it is the job's user already and nothing more is needed, which is
fastest. Any other run it guards while a deputy tends it.
"""

import math
import os
from contextlib import ExitStack, closing, suppress

from torsion.pbs.text import describe_error
from torsion.shepherd import journal, login, orders, processes
from torsion.shepherd.channel import MomChannel
from torsion.shepherd.deputy import Deputy
from torsion.shepherd.guarding import Guard
from torsion.shepherd.journal import boot_clock
from torsion.shepherd.ledgers import JournalLedger
from torsion.shepherd.orders import End, Remarks, Task, Template
from torsion.shepherd.tending import Tending

# So that a user has no process on a node for long after their last job there.
_DISMISS_AFTER_S = 2.0


class Custody:
    def __init__(self, channel: MomChannel) -> None:
        self._channel = channel
        self._deputy: Deputy | None = None
        self._login: bytes | None = None
        self._cached: login.Changes | None = None
        self._clean = True  # Nothing of an earlier run is among its children.

    def serve(self) -> int:
        """One run at a time, so every orphan is that run's. Returns 1 if any is left."""
        channel, template = self._channel, None
        dismiss_at, reusable = math.inf, True
        while channel.connected and reusable:
            channel.wait(dismiss_at - boot_clock())
            if boot_clock() >= dismiss_at:
                dismiss_at = math.inf
                self._dismiss_deputy()
            if not channel.inbox:
                continue
            kind, *fields = channel.inbox.pop(0)
            if kind == orders.TEMPLATE:
                template = orders.read_template(fields)
            elif kind == orders.LOGIN:
                self._login, self._cached = fields[0], login.Changes.decode(fields[0])
            elif kind == orders.RUN and template:
                task = Task(*fields)
                end = self._run(template, task)
                # What a prologue leaves behind must not be taken for the next job's.
                reusable = self._clean and not channel.was_orphaned and not self._has_strays(task)
                channel.send(orders.ENDED, end, reusable)
                dismiss_at = boot_clock() + _DISMISS_AFTER_S if self._deputy else math.inf
        self._dismiss_deputy()
        return 0 if self._clean else 1

    def _run(self, template: Template, task: Task) -> End:
        self._channel.journal_path = task.journal
        try:
            writer = journal.Writer(task.journal)
        except OSError as error:
            return End(orders.NEVER_BEGAN, describe_error(error))
        with closing(writer):
            with ExitStack() as cleanup:
                try:
                    _write_files(cleanup, template, task)
                except OSError as error:
                    end = End(orders.NEVER_BEGAN, describe_error(error))
                else:
                    end = self._attempt(template, task, writer)
            # If this fails pbs_mom is still told. Only if it misses that too is the run lost.
            with suppress(OSError):
                writer.add(journal.ENDED, end)
        return end

    def _attempt(self, template: Template, task: Task, writer: journal.Writer) -> End:
        if boot_clock() > task.expires_at:
            return End(orders.NEVER_BEGAN, "the order to start it came too late")
        processes.set_expendable(not task.guarded)
        processes.pin([] if task.guarded else task.cpus)
        if task.guarded:
            guard = Guard(self._channel, template, task, writer, self._deputy)
            try:
                return guard.run(self._login)
            finally:
                self._deputy = guard.deputy
        assert template.account is not None
        self._dismiss_deputy()
        tending = Tending(self._channel, template, task, template.account, JournalLedger(writer))
        end = tending.run(self._cached, Remarks())
        self._clean = tending.flock.empty
        return end

    def _has_strays(self, task: Task) -> bool:
        if task.hooks:
            self._dismiss_deputy()
        return task.guarded and self._deputy is None and processes.has_children()

    def _dismiss_deputy(self) -> None:
        if self._deputy:
            self._deputy.dismiss(self._channel.waiter.wait)
            self._deputy = None


def _write_files(cleanup: ExitStack, template: Template, task: Task) -> None:
    """The folders are not the user's, so a prologue can trust these paths."""
    os.umask(0o022)
    for path, content in task.files.items():
        _write_file(cleanup, path, content, None)
    if task.script_path:
        _write_file(cleanup, task.script_path, template.script, template)


def _write_file(cleanup: ExitStack, path: bytes, content: bytes, owner: Template | None) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700 if owner else 0o644)
    cleanup.callback(_remove, path)
    try:
        if owner and owner.account is None and os.geteuid() == 0:
            os.fchown(descriptor, owner.uid, -1)
        journal.write_all(descriptor, content)
    finally:
        os.close(descriptor)


def _remove(path: bytes) -> None:
    with suppress(OSError):
        os.unlink(path)

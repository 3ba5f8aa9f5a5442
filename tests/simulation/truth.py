"""What really happened, and the promises that the server's records are checked against."""

import re
from collections import defaultdict

from torsion.model.changes import HistoryKind
from torsion.model.job import Condition, JobState
from torsion.model.run import Ending, Preparing, RunId, RunPhase, Stopping, Suspended, Unconfirmed
from torsion.pbs import exit_status
from torsion.protocol.replies import Done, SubmitResults, Submitted
from torsion.protocol.requests import Delete
from torsion.rules.explain import pending_reason

SHORTEST_SILENCE_S = 40  # The simulation's node_lost_timeout.
START_TIMEOUT_S = 30
LONGEST_STALL_S = 200


class Truth:
    def __init__(self, world):
        self.world = world
        self.timeout_s = SHORTEST_SILENCE_S
        self.printed = {}  # Job number, by the name of the submission that it was given to.
        self.submissions = {}
        self.run_once = set()  # The names of those with -r n.
        self.names = {}  # By job number, as first committed.
        self.damaged = set()  # The jobs of which some record was damaged.
        self.ordered_at = {}  # By run: when the server last told it to begin.
        self.deletions_asked = set()
        self.reruns_asked = set()
        self.begun = defaultdict(list)  # Runs, by job and element.
        self.alive = set()  # Runs and ranks.
        self.ready = defaultdict(set)  # Ranks, by run.
        self.declared_dead = set()  # Runs.
        self.wrapping_up = set()
        self.exits = {}
        self.orphaned = set()
        self.damaged_journals = set()  # Runs.
        self.given_up = set()
        self.recorded = {}
        self.preempted = set()  # Runs.
        self.released_in_doubt = set()  # Those whose job was held, for its owner to decide.
        self.last_words = {}  # By run: the name of the image at which it stopped.
        self.has_image = set()  # The jobs and elements for which one was committed.
        self._records = {}
        self._job_outcomes = {}
        self._history_seen = self._checks = 0

    def answered(self, request, reply):
        if isinstance(reply, Submitted):
            self.printed_id(request, reply.job_id)
        elif isinstance(reply, SubmitResults):
            for submission, verdict in zip(request.jobs, reply.jobs, strict=True):
                self.answered(submission, verdict)
        elif isinstance(request, Delete) and isinstance(reply, Done):
            self._check_deleted(request, reply)

    def _check_deleted(self, request, reply):
        """However many slices and crashes it took, all that it does not complain of is done."""
        store = self.world.store
        refused = {problem.given for problem in reply.problems}
        for number in (int(text) for text in request.jobs if text.isdigit()):
            if number not in self.damaged and str(number) not in refused:
                job = store.job(number)
                runs = [store.last_run(number, None)]
                if job.array:
                    assert not job.array.waiting, "9: qdel left out elements, and did not say so"
                    runs = store.element_runs(number, 0, 99).values()
                goes_on = any(run and run.phase is RunPhase.ACTIVE for run in runs)
                is_done = job.outcome or (job.state in "RE" and not goes_on)
                assert is_done, f"9: qdel left out job {number}, and did not say so"

    def printed_id(self, request, job_id):
        number = int(job_id.split(".")[0].removesuffix("[]"))
        assert self.printed.setdefault(request.name, number) == number, "1: a retry made two jobs"
        assert list(self.printed.values()).count(number) == 1, "1: an id was given out twice"
        assert self.world.store.job(number), "1: an id was printed before it was committed"

    def began(self, order, machine):
        store, run = self.world.store, order.run
        job, earlier = store.job(run.number), self.begun[run.number, order.element]
        assert job and job.attempts >= run.attempt, "3: a run began before it was committed"
        assert run not in earlier, "3: a run began twice"
        boot, ordered_boot = (name.partition("/")[0] for name in (machine.boot, order.boot))
        assert boot == ordered_boot, "3: a run began in the wrong boot"
        waited_s = self.world.time - self.ordered_at[run]
        assert waited_s < START_TIMEOUT_S + 1, "3: a run began on an order that had expired"
        goes_on = earlier and order.origin and self.last_words.get(earlier[-1]) == order.origin.name
        runs_once = self.names[run.number] in self.run_once
        assert not (earlier and runs_once) or goes_on, "3: a job with -r n ran twice"
        afresh = not order.origin and (run.number, order.element) in self.has_image
        assert not afresh or run.number in self.reruns_asked or self._doubted(run), (
            "2: a job that has an image began afresh"
        )
        overlapping = {old for old, _ in self.alive if old in earlier} - self.declared_dead
        # What is left of one that stopped at its image is only waiting to be cleared away.
        overlapping -= self.last_words.keys() | self.released_in_doubt
        may_overlap = job.rerunnable or run in self.declared_dead
        assert may_overlap or not overlapping, f"3: two runs of job {run.number} overlap"
        if len(order.allotments) > 1:
            assert len(self.ready[run]) == len(order.allotments), "3: began before all agreed"
            assert self._doubted(run) or store.last_run(run.number, order.element).launched
        assert (run.number, order.element) not in self.recorded or self._doubted(run), (
            "2: a job began after its outcome"
        )
        for condition, parent in self.submissions[self.names[run.number]]:
            self._check_met(condition, store.job(parent))
        earlier.append(run)
        self.alive.add((run, 0))

    def restoring(self, order, failure):
        removed = failure and failure.ending is Ending.UNRESTORED
        excused = self._doubted(order.run) or order.run.number in self.reruns_asked
        assert not removed or excused, "2: an image was removed that its job still needed"

    def saved(self, run, image):
        if image.final:
            self.last_words[run] = image.name

    def prepared(self, run, rank):
        self.ready[run].add(rank)
        if rank:
            self.alive.add((run, rank))

    def ended(self, run, rank, end):
        self.alive.discard((run, rank))
        if end.ending is Ending.FINISHED and rank == 0:
            self.exits[run] = end.exit_status

    def script_ended(self, run):
        self.wrapping_up.add(run)

    def died(self, run, rank):
        self.alive.discard((run, rank))

    def shepherd_killed(self, run, rank):
        self.alive.discard((run, rank))
        self.orphaned.add(run)

    def journal_damaged(self, run, rank):
        self.shepherd_killed(run, rank)
        self.damaged_journals.add(run)

    def halted(self, run):
        needless = (
            not self._doubted(run)
            and run.number not in self.reruns_asked
            and run not in self.preempted
            and run not in self.damaged_journals  # It is dead, whatever its node believes.
            and not self._over_somewhere(run)
        )
        assert not needless, (
            f"4: run {run.number}.{run.attempt} was killed, and nobody asked for it"
        )

    def swept(self, run, rank, end):
        overdue = end.exit_status == exit_status.OVER_WALLTIME or end.ending is Ending.NEVER_BEGAN
        excused = (
            overdue
            or run in self.last_words
            or run.number in self.reruns_asked
            or run in self.preempted
            or self._doubted(run)
            or self._over_somewhere(run)
        )
        assert excused, "4: the node killed a healthy run"
        self.ended(run, rank, end)

    def check_store(self):
        """After every commit."""
        store = self.world.store
        for sequence, entry, run in store.history(self._history_seen, 10_000):
            self._history_seen = sequence
            if run is None and entry.attempt is not None:  # A note comes without its run.
                run = store.run(entry.number, entry.element, entry.attempt)
            if entry.happening is HistoryKind.STARTED:
                self._records[self._id(run)] = run
            elif entry.happening is HistoryKind.ENDED:
                self._check_outcome(run)
            elif entry.happening is HistoryKind.REQUEUED:
                self._check_requeue(run)
            elif entry.happening is HistoryKind.CHECKPOINTED:
                assert self._id(run) in self.last_words, "2: recorded as checkpointed, but was not"
            elif entry.detail.startswith("Job preempted"):
                assert store.job(run.number).shape.queue != "urgent"
                self.preempted.add(self._id(run))
            elif entry.detail.startswith("Image") and run.phase is not RunPhase.DISOWNED:
                self.has_image.add((run.number, run.element))
        names = []
        for job, name, _ in store.listed_jobs(0, 0, 10_000):
            name = self.names.setdefault(job.number, name) if job.number in self.damaged else name
            assert self.names.setdefault(job.number, name) == name, "1: an id was given out twice"
            names.append(name)
            assert self.printed.get(name, job.number) == job.number, "1: an id changed hands"
            if job.outcome or job.number in self._job_outcomes:
                first = self._job_outcomes.setdefault(job.number, job.outcome)
                if job.number in self.damaged:
                    self._check_rebuilt_outcome(job, first)
                else:
                    assert job.outcome == first, "2: a job's outcome changed"
                assert job.state is JobState.COMPLETE
        assert len(names) == len(set(names)), "1: one submission made two jobs"
        assert self.printed.keys() <= set(names), "1: a printed id was lost"

    def check_memory(self, cluster):
        """After every step of the server."""
        _check_run_indexes(cluster)
        for name, node in cluster.nodes.items():
            runs = [(part.live.record, part.rank) for part in node.parts.values()]
            held = [run.allotments[rank] for run, rank in runs if not run.suspension]
            slots = [slot for allotment in held for slot in allotment.slots]
            is_shared = len(held) > 1 and any(allotment.exclusive for allotment in held)
            assert not is_shared, f"an exclusive job shares {name}"
            assert len(slots) == len(set(slots)), f"a slot of {name} is taken twice"
            assert len(slots) <= self.world.machines[name].cores, f"{name} has too many jobs"
            assert set(slots) == cluster.capacity.rooms[name].taken
        for name, queue in cluster.queues.items():
            jobs = [job for job in cluster.jobs.values() if job.shape.queue == name]
            queued = sum(job.unfinished for job in jobs)
            runs = (it for job in jobs for it in cluster.runs.of(job.number).values())
            running = sum(not live.record.suspension for live in runs)
            assert queued == cluster.jobs.unfinished.of(name), f"queue {name} miscounts its jobs"
            # In an array that is rebuilt, the elements that were deleted seem to wait.
            sound = sum(job.unfinished for job in jobs if job.number not in self.damaged)
            assert sound <= (queue.max_queuable or sound), f"queue {name} is too full"
            # An operator's resume, like qrun, overrules the limit.
            assert running <= (queue.max_running or running) or self.world.interrupts
        # Reasons take a forecast, which is slow.
        self._checks += 1
        asks_why = self._checks % (64 if self.world.healing else 16) == 0
        for job in cluster.jobs.values():
            if job.state in (JobState.RUNNING, JobState.SUSPENDED, JobState.EXITING):
                assert job.number in cluster.runs, "5: a job shows R with no run"
            elif job.state is not JobState.COMPLETE and not job.array and asks_why:
                reason = pending_reason.why_waiting(cluster, job, job.holds, throttled=False)
                assert reason.removeprefix("Not Running: "), "5: a job waits with no reason"
                due = job.state is JobState.WAITING  # The next tick wakes it.
                if "about to start" in reason and not due and not cluster.needs_scheduling:
                    # Backfill can move a booking. The next tick's pass makes use of that.
                    several = len(cluster.scheduler.state.waiting.eligible) > 1
                    could = next(cluster.scheduler.starts(cluster.now.wall), None)
                    assert several and could, "5: a job that could start was passed over"
            if job.array and job.array.limit:
                assert job.array.running <= job.array.limit, "an array's limit was passed"

    def check_deadlines(self, cluster):
        """After every tick of the server."""
        for live in cluster.runs.stopping.values():
            # One that is to run again waits for its nodes, and their timers may be paused.
            # A silence that begins in a stall is noticed only after it.
            bound_s = 70 if live.record.deletion else 70 + 7 * self.timeout_s + LONGEST_STALL_S
            assert cluster.now.uptime - live.phase_since < bound_s, "5: a job is stuck in E"
        for live in cluster.runs.preparing.values():
            assert cluster.now.uptime - live.phase_since < 1000, "5: a job is stuck in starting"

    def check_all_done(self):
        store = self.world.store
        # A node that was declared dead is not listened to about its old runs.
        doubtful = {str(run.number) for run in self.declared_dead} | set(map(str, self.damaged))
        left = [it for it in self.world.disks.images if re.match(r"\d+", it[2])[0] not in doubtful]
        assert not left, "6: an image was left over"
        spooled = {run for machine in self.world.machines.values() for run in machine.spool}
        spooled = {run for run in spooled if run.number not in self.damaged}
        assert spooled <= self.declared_dead, "6: output was left in a spool"
        for job, _, _ in store.listed_jobs(0, 0, 10_000):
            assert not job.live, f"5: job {job.number} never finished"
            if job.number in self.damaged:
                self._check_success_is_true(job)
                continue
            if job.array:
                runs = store.element_runs(job.number, 0, 99).values()
                troubles = sum(bool(run.outcome and run.output.trouble) for run in runs)
                assert job.array.output_troubles == troubles, "6: an array miscounts its output"
            elements = list(job.array.indices()) if job.array else [None]
            statuses = [self.recorded.get((job.number, element)) for element in elements]
            if None in statuses:
                unroutable = "rejected by all possible destinations" in job.outcome.comment
                explained = job.number in self.deletions_asked or job.awaits or unroutable
                assert explained, "2: a job vanished"
            assert (job.outcome.exit_status == 0) == all(status == 0 for status in statuses)

    def _check_success_is_true(self, job):
        if job.outcome.exit_status == 0:
            for element in job.array.indices() if job.array else [None]:
                statuses = [self.exits.get(run) for run in self.begun[job.number, element]]
                assert statuses[-1:] == [0], f"2: job {job.number} did not succeed, as is recorded"

    def _check_rebuilt_outcome(self, job, first):
        """What is made up for a damaged record may say less than that did, but nothing false."""
        assert job.outcome, f"2: job {job.number} had ended, and is back"
        status = job.outcome.exit_status
        is_honest = status in (first.exit_status, exit_status.LOST)
        # Which of an array's elements were deleted before they ran is lost with its record.
        is_honest |= bool(job.array and status and first.exit_status)
        assert is_honest, f"2: job {job.number} had {first.exit_status}, and now has {status}"

    def _check_outcome(self, record):
        run, status = self._id(record), record.outcome.exit_status
        key = (record.number, record.element)
        assert key not in self.recorded, f"2: job {record.number} has two outcomes"
        self.recorded[key] = status
        if status == exit_status.LOST and record.number in self.damaged:
            return
        dropped = run in self.last_words and status == exit_status.LOST and run not in self.given_up
        assert not dropped or run in self.damaged_journals, (
            "2: a job that had stopped at its image was lost"
        )
        if status == exit_status.LOST:
            assert run in self.orphaned or self._cut_off(record), "4: a run was lost needlessly"
        elif status == exit_status.DELETED:
            assert record.number in self.deletions_asked, "2: recorded as deleted, but was not"
        else:
            assert self.exits.get(run) == status, "2: the exit status is not the true one"
        if record.phase is RunPhase.ENDED and run not in self.declared_dead:
            gone = all(other != run for other, _ in self.alive)
            assert gone, "2: an end was recorded as confirmed while the run lives"

    def _check_requeue(self, record):
        interrupted = record.preempted or record.rerun_reason or record.suspension
        if interrupted and record.phase is RunPhase.DISOWNED:
            self.released_in_doubt.add(self._id(record))
        if self._id(record) in self.begun[record.number, record.element]:
            run = self._id(record)
            held = run in self.orphaned and (record.number, record.element) in self.has_image
            asked = record.number in self.reruns_asked or run in self.preempted or held
            assert asked or self._cut_off(record), "4: a run that had begun was requeued needlessly"

    def _cut_off(self, record):
        """Its node was rebooted, or was silent for so long that the server gave the run up."""
        run = self._id(record)
        if record.number in self.damaged:
            return True
        boots = tuple(self.world.machines[it.node].boot for it in record.allotments)
        return run in self.given_up or boots != record.boots

    def _over_somewhere(self, run):
        """A parallel run whose script never began or has ended, or that has lost a node."""
        record = self._records[run]
        begun = run in self.begun[record.number, record.element]
        ended = run in self.exits or run in self.wrapping_up or run in self.last_words
        lost = self._cut_off(record) or run in self.orphaned
        return len(record.allotments) > 1 and (not begun or ended or lost)

    def note_silences(self, cluster):
        """Before every tick of the server."""
        for name, node in cluster.nodes.items():
            if self.world.time - self.world.heard_at[name] > self.timeout_s:
                self.given_up.update(node.parts)

    def _doubted(self, run):
        is_damaged = run.number in self.damaged
        return run.number in self.deletions_asked or run in self.given_up or is_damaged

    def _check_met(self, condition, parent):
        if condition is Condition.STARTED:
            assert parent.starts, "a job began before the one that it follows"
            return
        assert parent.outcome, "a job began before the one that it awaits had ended"
        if condition is not Condition.ENDED:
            assert (parent.outcome.exit_status == 0) == (condition is Condition.SUCCEEDED)

    def _id(self, record):
        return RunId(self.world.incarnation, record.number, record.attempt)


def _check_run_indexes(cluster):
    """Checks that each index of the run table holds just the runs that are in its state."""
    table = cluster.runs
    runs = [live for by_element in table.values() for live in by_element.values()]

    def in_state(state):
        return {live for live in runs if isinstance(live.record.state, state)}

    assert set(table.preparing.values()) == in_state(Preparing)
    assert set(table.stopping.values()) == in_state(Stopping)
    assert set(table.unconfirmed.values()) == in_state(Unconfirmed)
    suspended = {live for by_element in table.suspended.values() for live in by_element.values()}
    assert suspended == in_state(Suspended)
    active = [live for live in runs if live.record.phase is RunPhase.ACTIVE]
    assert set(table.checkpointable.values()) == {
        live for live in active if live.record.checkpoints
    }

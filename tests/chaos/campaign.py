"""One run of chaos: the users, the witness and the faults side by side, and then the checks."""

import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

from tests.chaos.checker import Checker, admits_bad_output
from tests.chaos.faults import FAILOVERS, OF_THE_DATABASE, Faults
from tests.chaos.site import now
from tests.chaos.witness import Witness
from tests.chaos.workload import CriuUser, HistoryRow, User
from tests.support.checkpoints import working_criu
from tests.support.shell import PATIENCE_S, wait_until
from torsion import PbsError

_FAULTS_AT_ONCE = 3
_MOST_UNFINISHED = 400


class Campaign:
    def __init__(self, network, seed, jobs, faults, only=None):
        """`only` is a kind of fault and the hosts to do it to."""
        self._network, self._random, self._only = network, Random(seed), only
        self._wanted_jobs, self._wanted_faults = jobs, faults
        self._told, self._witness = HistoryRow(), Witness(network)
        logins = {"alice": network.alice, "bob": network.daemon_hosts[-1].bob}
        logins["olga"] = network.head.olga
        *self._users, bystander = (
            User(login, name, self._told, Random(f"{seed}{name}")) for name, login in logins.items()
        )
        if working_criu():
            self._users.append(CriuUser(network.admin, "root", self._told, Random(f"{seed}root")))
        self._faults = Faults(network, self._random, bystander)
        self._begun_faults = 0
        self._stop = threading.Event()

    def run(self):
        """Returns the violations."""
        witness, began_at = self._witness, now()
        with ThreadPoolExecutor(1 + len(self._users) + _FAULTS_AT_ONCE) as threads:
            try:
                self._tasks = [threads.submit(witness.watch, self._stop)]
                working = [
                    threads.submit(user.work, self._wants_jobs, self._has_room, self._stop)
                    for user in self._users
                ]
                self._tasks += working
                self._attack(threads)
                self._await(lambda: all(task.done() for task in working))
                self._await(self._release_all)
            except AssertionError as error:
                witness.violations.append(str(error))
            finally:
                self._stop.set()
        while witness.follow():
            pass
        checker = Checker(self._network, self._told, witness, self._faults.done)
        with suppress(AssertionError):
            wait_until(lambda: witness.violations or not any(checker.leftovers()))
        self._report(checker, now() - began_at)
        return [*checker.violations(), *checker.leftovers()]

    def faults(self):
        return sorted(self._faults.done, key=lambda fault: fault.began_at)

    def _attack(self, threads):
        """Inflicts the faults in step with the jobs, and at most one at a time on each host."""
        active, deck = {}, []
        while self._begun_faults < self._wanted_faults:
            due_at = self._wanted_jobs * (self._begun_faults + 0.5) / self._wanted_faults
            deck = deck or self._shuffled_deck()

            def is_due(due_at=due_at, deck=deck):
                for hosts in [hosts for hosts, task in active.items() if task.done()]:
                    active.pop(hosts).result()
                busy = set().union(*active)
                free = [card for card in deck if busy.isdisjoint(card[1])]
                return self._told.jobs >= due_at and len(active) < _FAULTS_AT_ONCE and free

            kind, hosts = self._await(is_due)[0]
            deck.remove((kind, hosts))
            active[hosts] = threads.submit(self._faults.inflict, kind, hosts)
            self._begun_faults += 1
            if self._begun_faults % 25 == 0:
                print(f"{self._told.jobs} jobs, {self._begun_faults} faults", flush=True)
        for task in active.values():
            task.result()

    def _shuffled_deck(self):
        """Returns the next faults. Each kind comes once before any repeats, PostgreSQL's first.

        It holds no more than are still wanted, so that none of those is passed over.
        """
        if self._only:
            kind, names = self._only
            cards = (card for card in self._faults.possible() if card[1][0].name in names)
            return list(dict.fromkeys(card for card in cards if card[0] == kind))
        cards = list(self._faults.possible())
        self._random.shuffle(cards)
        firsts, repeats = {}, []
        for card in cards:
            if card[0] in firsts:
                repeats.append(card)
            else:
                firsts[card[0]] = card
        kinds = sorted(firsts, key=lambda kind: kind not in (*FAILOVERS, *OF_THE_DATABASE))
        deck = [*(firsts[kind] for kind in kinds), *repeats]
        return deck[: self._wanted_faults - self._begun_faults]

    def _wants_jobs(self):
        return self._told.jobs < self._wanted_jobs

    def _has_room(self):
        share = min(1, (self._begun_faults + 1) / max(1, self._wanted_faults))
        keeps_pace = self._told.jobs < self._wanted_jobs * share
        return keeps_pace and self._witness.unfinished < _MOST_UNFINISHED

    def _await(self, condition):
        while not (value := condition()):
            for task in self._tasks:
                if task.done():
                    task.result()
            for host in self._network.daemon_hosts:
                status = host.process.poll()
                assert status is None or status <= 0, f"4: {host.role} on {host.name} failed"
            if now() - self._witness.progressed_at > PATIENCE_S:
                jobs = [job for job in self._witness.client.jobs() if job.state != "complete"]
                raise AssertionError(f"5: nothing ends, of {len(jobs)} jobs such as {jobs[:3]}")
            time.sleep(0.02)
        return value

    def _release_all(self):
        """Releases held jobs, and returns whether every job is complete.

        An earlier release may have been refused, and a failed restart holds its job.
        """
        client = self._witness.client
        jobs = [job for job in client.jobs() if job.state != "complete"]
        for job in (job for job in jobs if job.state == "held"):
            submission = self._told.submissions[job.name]
            submission.released_at = submission.released_at or now()
            with suppress(PbsError):
                client.release(job.id)
        time.sleep(0.5)
        return not jobs

    def _report(self, checker, taken_s):
        submissions, faults = self._told.submissions.values(), self._faults.done
        kinds = Counter(submission.kind for submission in submissions if submission.job_id)
        statuses = Counter(
            "its own" if job.exit_status in range(256) else job.exit_status
            for job in checker.jobs.values()
        )
        restarts = sum(run.is_restart for runs in self._witness.runs.values() for run in runs)
        refusals = Counter(
            re.sub(r"\d+", "N", submission.refusal.strip())
            for submission in submissions
            if submission.refusal
        )
        store = "PostgreSQL" if self._network.database else "SQLite"
        print(f"{self._told.jobs} jobs and {len(faults)} faults in {taken_s:.0f} s, on {store}")
        print(f"  submissions: {dict(kinds)}")
        for refusal, times in refusals.most_common():
            print(f"  refused {times} times: {refusal}")
        print(f"  faults: {dict(Counter(fault.kind for fault in faults))}")
        print(f"  exit statuses: {dict(statuses)}")
        by_criu = sum(
            self._witness.restarts[submission.job_id]
            for submission in submissions
            if submission.kind == "criu"
        )
        print(f"  restarts from checkpoints: {restarts} by jobs' own means, {by_criu} by CRIU")
        spoilt = Counter(
            re.sub(r"\d+", "N", job.reason)
            for job in checker.jobs.values()
            if admits_bad_output(job.reason)
        )
        for reason, times in spoilt.most_common():
            print(f"  {times} jobs said: {reason}")

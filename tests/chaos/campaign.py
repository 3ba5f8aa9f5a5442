"""One chaos run: the users, the observer and the faults side by side, and then the checks."""

import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from random import Random

from tests.chaos.checker import Checker, admits_bad_output
from tests.chaos.faults import DATABASE_FAULTS, FAILOVERS, FaultInjector
from tests.chaos.observer import Observer
from tests.chaos.site import now
from tests.chaos.workload import CriuUser, SubmissionLog, User
from tests.support.checkpoints import working_criu
from tests.support.shell import PATIENCE_S, wait_until
from torsion import PbsError

_MAX_FAULTS_AT_ONCE = 3
_MAX_UNFINISHED_JOBS = 400


class Campaign:
    def __init__(self, site, seed, jobs, faults, breakage=None):
        """With a `breakage`, only the fault that exposes that breakage is injected."""
        self._site = site
        self._random = Random(seed)
        self._breakage = breakage
        self._wanted_jobs = jobs
        self._wanted_faults = faults
        self._log = SubmissionLog()
        self._observer = Observer(site)

        def make_user(name, login, kind=User):
            return kind(login, name, self._log, Random(f"{seed}{name}"))

        login_host = site.daemon_hosts[-1]
        self._users = [make_user("alice", site.alice), make_user("bob", login_host.bob)]
        # olga submits only the jobs that a fault needs.
        olga = make_user("olga", site.head.olga)
        self._injector = FaultInjector(site, self._random, olga, self._observer)
        if working_criu():
            self._users.append(make_user("root", site.admin, CriuUser))
        self._begun_faults = 0
        self._tasks = []  # The futures of the observer and the users.
        self._stop = threading.Event()

    def run(self):
        """Runs the jobs and the faults, prints a summary, and returns the violations."""
        observer, began_at = self._observer, now()
        with ThreadPoolExecutor(1 + len(self._users) + _MAX_FAULTS_AT_ONCE) as threads:
            try:
                self._tasks.append(threads.submit(observer.watch, self._stop))
                user_tasks = [
                    threads.submit(user.work, self._wants_jobs, self._may_submit, self._stop)
                    for user in self._users
                ]
                self._tasks += user_tasks
                self._inject_faults(threads)
                self._await(lambda: all(task.done() for task in user_tasks))
                self._await(self._release_all)
            except AssertionError as error:
                observer.violations.append(str(error))
            finally:
                self._stop.set()
        while observer.read_events():
            pass
        checker = Checker(self._site, self._log, observer, self._injector.done)
        with suppress(AssertionError):
            wait_until(lambda: observer.violations or not any(checker.leftovers()))
        self._print_summary(checker, now() - began_at)
        return [*checker.violations(), *checker.leftovers()]

    def faults(self):
        return sorted(self._injector.done, key=lambda fault: fault.began_at)

    def _inject_faults(self, threads):
        """Injects the faults in step with the jobs, and at most one at a time on each host."""
        active = {}  # The future of each fault in progress, by the fault's hosts.
        pending = []
        while self._begun_faults < self._wanted_faults:
            pending = pending or self._plan_faults()
            fault = self._await(partial(self._next_due_fault, pending, active))
            pending.remove(fault)
            active[fault.hosts] = threads.submit(self._injector.inject, fault)
            self._begun_faults += 1
            if self._begun_faults % 25 == 0:
                print(f"{self._log.job_count} jobs, {self._begun_faults} faults", flush=True)
        for task in active.values():
            task.result()

    def _next_due_fault(self, pending, active):
        """Drops the finished faults from `active`, and returns a fault that may begin, or None."""
        for hosts, task in list(active.items()):
            if task.done():
                active.pop(hosts).result()
        due_at_job_count = self._wanted_jobs * (self._begun_faults + 0.5) / self._wanted_faults
        if self._log.job_count < due_at_job_count or len(active) >= _MAX_FAULTS_AT_ONCE:
            return None
        busy_hosts = {host for hosts in active for host in hosts}
        return next((fault for fault in pending if busy_hosts.isdisjoint(fault.hosts)), None)

    def _plan_faults(self):
        """Returns the next faults. Each kind comes once before any repeats, PostgreSQL's first.

        The list has no more faults than are still wanted, so that none of them is passed over.
        """
        faults = list(self._injector.possible())
        if breakage := self._breakage:
            return [
                fault
                for fault in dict.fromkeys(faults)
                if fault.kind == breakage.fault and fault.hosts[0].name in breakage.hosts
            ]
        self._random.shuffle(faults)
        first_by_kind, repeats = {}, []
        for fault in faults:
            if fault.kind in first_by_kind:
                repeats.append(fault)
            else:
                first_by_kind[fault.kind] = fault
        postgres_kinds = FAILOVERS + DATABASE_FAULTS
        firsts = sorted(first_by_kind.values(), key=lambda fault: fault.kind not in postgres_kinds)
        return (firsts + repeats)[: self._wanted_faults - self._begun_faults]

    def _wants_jobs(self):
        return self._log.job_count < self._wanted_jobs

    def _may_submit(self):
        """Returns whether the jobs are not ahead of the faults, and the backlog is small enough."""
        share = min(1, (self._begun_faults + 1) / max(1, self._wanted_faults))
        keeps_pace = self._log.job_count < self._wanted_jobs * share
        return keeps_pace and self._observer.unfinished_count < _MAX_UNFINISHED_JOBS

    def _await(self, condition):
        """Waits for a true value. Fails if a thread or a daemon fails, or if no job ends."""
        while not (value := condition()):
            for task in self._tasks:
                if task.done():
                    task.result()
            for host in self._site.daemon_hosts:
                status = host.process.poll()
                assert status is None or status <= 0, f"4: {host.role} on {host.name} failed"
            if now() - self._observer.progressed_at > PATIENCE_S:
                jobs = [job for job in self._observer.client.jobs() if job.state != "complete"]
                raise AssertionError(f"5: nothing ends, of {len(jobs)} jobs such as {jobs[:3]}")
            time.sleep(0.02)
        return value

    def _release_all(self):
        """Releases held jobs, and returns whether every job is complete.

        An earlier release may have been refused, and a failed restart holds its job.
        """
        client = self._observer.client
        jobs = [job for job in client.jobs() if job.state != "complete"]
        for job in jobs:
            if job.state != "held":
                continue
            submission = self._log.submissions[job.name]
            submission.released_at = submission.released_at or now()
            with suppress(PbsError):
                client.release(job.id)
        time.sleep(0.5)
        return not jobs

    def _print_summary(self, checker, elapsed_s):
        submissions, faults = self._log.submissions.values(), self._injector.done
        kinds = Counter(submission.kind for submission in submissions if submission.job_id)
        statuses = Counter(
            "its own" if job.exit_status in range(256) else job.exit_status
            for job in checker.jobs.values()
        )
        restarts = sum(run.is_restart for runs in self._observer.runs.values() for run in runs)
        refusals = Counter(
            re.sub(r"\d+", "N", submission.refusal.strip())
            for submission in submissions
            if submission.refusal
        )
        store = "PostgreSQL" if self._site.database else "SQLite"
        print(
            f"{self._log.job_count} jobs and {len(faults)} faults in {elapsed_s:.0f} s, on {store}"
        )
        print(f"  submissions: {dict(kinds)}")
        for refusal, times in refusals.most_common():
            print(f"  refused {times} times: {refusal}")
        print(f"  faults: {dict(Counter(fault.kind for fault in faults))}")
        print(f"  exit statuses: {dict(statuses)}")
        by_criu = sum(
            self._observer.restarts[submission.job_id]
            for submission in submissions
            if submission.kind == "criu"
        )
        print(f"  restarts from checkpoints: {restarts} by jobs' own means, {by_criu} by CRIU")
        output_problems = Counter(
            re.sub(r"\d+", "N", job.reason)
            for job in checker.jobs.values()
            if admits_bad_output(job.reason)
        )
        for reason, times in output_problems.most_common():
            print(f"  {times} jobs have the comment: {reason}")

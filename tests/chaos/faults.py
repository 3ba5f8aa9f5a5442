"""The faults of a chaos run. Each one ends by itself, and touches only the test's own hosts."""

import os
import signal
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.chaos.site import START_TIMEOUT_S, now
from tests.support.shell import wait_until

# Only these faults may cost a job its run.
RUN_KILLING = ("kill_shepherd", "freeze_shepherd", "lose_power")
# Each of these faults lasts until the standby server has taken over.
FAILOVERS = ("kill_leader", "freeze_leader", "cut_leader")
DATABASE_FAULTS = ("restart_database", "freeze_database", "cut_database", "promote_database")
# These faults make a host silent, so a job with -r y may run again.
SILENCING = ("kill_daemon", "stop_daemon", "freeze_daemon", "oversleep", "cut_link", *FAILOVERS)
_ALL_PORTS = "1-65535"


class PlannedFault(NamedTuple):
    kind: str  # The name of a method of `FaultInjector`.
    hosts: tuple  # The hosts that must have no other fault meanwhile.


class Fault(NamedTuple):
    """A fault that has been injected, and has ended."""

    kind: str
    host: str
    began_at: float
    ended_at: float


class FaultInjector:
    def __init__(self, site, random, user, observer):
        self._site, self._random, self._user, self._observer = site, random, user, observer
        self.done = []

    def possible(self):
        """Yields the faults that this site can have. One that comes twice is twice as likely."""
        site = self._site
        for host in site.daemon_hosts:
            kinds = ["kill_daemon", "kill_daemon", "stop_daemon", "freeze_daemon", "cut_link"]
            kinds += ["step_clock", "fill_disk"]
            if host.name.startswith("n"):
                kinds += [*RUN_KILLING, "kill_shepherd", "kill_fork_server", "oversleep"]
            for kind in kinds:
                yield PlannedFault(kind, (host,))
        if site.database:
            for kind in FAILOVERS * 2:
                yield PlannedFault(kind, tuple(site.servers))
            for kind in DATABASE_FAULTS * 2:
                yield PlannedFault(kind, (site.database,))

    def inject(self, fault):
        """Runs the fault to its end. A fault's method may return more exact times for it."""
        host = self._site.leader() if fault.kind in FAILOVERS else fault.hosts[0]
        began_at = now()
        exact_times = getattr(self, fault.kind)(host)
        began_at, ended_at = exact_times or (began_at, now())
        self.done.append(Fault(fault.kind, host.name, began_at, ended_at))

    def kill_daemon(self, host, signal_number=signal.SIGKILL):
        host.process.send_signal(signal_number)
        host.process.wait()
        self._pause(2)
        host.start()

    def stop_daemon(self, host):
        self.kill_daemon(host, signal.SIGTERM)

    def freeze_daemon(self, host):
        host.process.send_signal(signal.SIGSTOP)
        self._pause(4)
        host.process.send_signal(signal.SIGCONT)

    def oversleep(self, host):
        """Stops the node's daemon for so long that it wakes to orders that have expired."""
        # The jobs must reach the server before it notices the silence, or it orders nothing.
        self._user.wait_until_ready()
        host.process.send_signal(signal.SIGSTOP)
        os.waitpid(host.process.pid, os.WUNTRACED)
        began_at = now()
        try:
            # The checker counts an order's age from when the observer saw it.
            for job_id in self._user.submit_to(host.name):
                self._observer.await_start_if_ordered(job_id)
            time.sleep(2 * START_TIMEOUT_S)
            return began_at, now()
        finally:
            host.process.send_signal(signal.SIGCONT)

    def kill_shepherd(self, host):
        self._signal_one(host, ("pbs_shepherd", "pbs_deputy"), signal.SIGKILL)

    def freeze_shepherd(self, host):
        frozen = self._signal_one(host, ("pbs_shepherd", "pbs_deputy"), signal.SIGSTOP)
        self._pause(4)
        with suppress(psutil.Error):
            frozen.resume()

    def kill_fork_server(self, host):
        self._signal_one(host, ("pbs_forkserver",), signal.SIGKILL)

    def lose_power(self, host):
        host.lose_power()
        host.process.wait()
        self._pause(2)
        host.start()

    def cut_link(self, host):
        host.cut_off()
        self._pause(3 if host in self._site.servers else 12)
        host.reconnect()

    def fill_disk(self, host):
        with open(host.disk / "filler", "wb", buffering=0) as filler:
            give_up_at = now() + self._random.uniform(1, 4)
            while now() < give_up_at:
                disk = os.statvfs(host.disk)
                with suppress(OSError):
                    size = os.fstat(filler.fileno()).st_size
                    os.posix_fallocate(filler.fileno(), size, disk.f_bavail * disk.f_frsize)
                time.sleep(0.05)
            os.unlink(filler.name)

    def step_clock(self, host):
        """Sets the host's clock to another offset from the true time, until the next step."""
        host.set_clock(self._random.choice((0, 5, 90, 3600, 36_000)) * self._random.choice((1, -1)))
        time.sleep(1)  # libfaketime reads the offset once a second.

    def kill_leader(self, host):
        host.process.kill()
        host.process.wait()
        self._await_successor(host)
        host.start()

    def freeze_leader(self, host):
        host.process.send_signal(signal.SIGSTOP)
        self._await_successor(host)
        host.process.send_signal(signal.SIGCONT)

    def cut_leader(self, host):
        """Cuts the leader off from the database and from every other host."""
        host.cut_off(_ALL_PORTS)
        self._await_successor(host)
        host.reconnect()

    def restart_database(self, database):
        database.primary.stop(cleanly=self._random.random() < 0.5)
        self._pause(6)
        database.primary.start()
        database.primary.replicate_synchronously()

    def freeze_database(self, database):
        with database.primary.frozen():
            time.sleep(self._random.uniform(2, 8))

    def cut_database(self, database):
        database.primary.host.cut_off(_ALL_PORTS)
        time.sleep(self._random.uniform(2, 8))
        database.primary.host.reconnect()

    def promote_database(self, database):
        """The primary crashes, and returns as the standby. Until then no commit is confirmed."""
        database.primary.stop()
        database.primary, database.standby = database.standby, database.primary
        database.primary.promote()
        database.standby.follow(database.primary)
        database.primary.replicate_synchronously()

    def _await_successor(self, failed):
        (other,) = (server for server in self._site.servers if server is not failed)
        wait_until(other.leads, f"{other.name} to take over")
        # The pause lets the old leader wake to a cluster that has moved on.
        self._pause(2)

    def _signal_one(self, host, names, signal_number):
        def signalled():
            with suppress(psutil.Error, IndexError):
                chosen = self._random.choice(
                    [process for process in host.processes() if process.name() in names]
                )
                chosen.send_signal(signal_number)
                return chosen
            return None

        return wait_until(signalled, f"one of {names}")

    def _pause(self, max_s):
        time.sleep(self._random.uniform(0, max_s))

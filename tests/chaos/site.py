"""The cluster of a chaos run, whose hosts each have a small disk and a clock of their own."""

import glob
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.checkpoints import working_criu
from tests.support.hosts import PATH, PORT, USERS, Host, Network, run
from tests.support.postgres import Postgres
from tests.support.shell import wait_until

START_TIMEOUT_S = 3
_SETTINGS = (
    f"job_start_timeout = {START_TIMEOUT_S}, node_check_rate = 10, node_lost_timeout = 8,"
    " kill_delay = 1, keep_completed = 0, acl_roots = root@head"
)
# The jobs that CRIU saves are root's, because root may lack what CRIU needs for other users'.
OWNERS = USERS | {"root": 0}
SERVERS, DATABASE = ("head", "spare"), "db"
# This node does not share the users' home directories, so its jobs' output must be delivered.
SPOOLING_NODE = "n3"
_SLOTS = {"n1": 16, "n2": 16, SPOOLING_NODE: 2}

# libfaketime 0.9.10 garbles waits until a time on the monotonic clock, which is how Python waits.
# This library is loaded ahead of libfaketime, and passes those calls straight to the C library.
_REAL_WAITS_SOURCE = b"""#include <dlfcn.h>
#define TRUE(name) int name(long a, long b, long c, long d) { \\
    static int (*own)(long, long, long, long); \\
    own = own ? own : dlsym(dlopen("libc.so.6", RTLD_LAZY), #name); \\
    return own(a, b, c, d); }
TRUE(clock_nanosleep) TRUE(pthread_cond_timedwait) TRUE(sem_clockwait)
"""


def now():
    """Returns the time as in /proc/uptime, which jobs read and which no fault changes."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def faketime_library():
    return next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None)


class ChaosHost(Host):
    """A host with a small disk and its own clock. The caller needs its own mount namespace."""

    def _make_files(self, users):
        super()._make_files(users)
        self.role = "pbs_server" if self.name in SERVERS else "pbs_mom"
        self.disk = self.directory / "var/spool"
        size = "768m" if self.name in SERVERS else "64m"
        run("mount", "-t", "tmpfs", "-o", f"size={size},mode=755", "disk", self.disk)
        self.set_clock(0)
        (self.homes / "root").mkdir(0o700, exist_ok=True)

    def set_clock(self, offset_s):
        draft = self.path("/tmp/clock.new")
        draft.write_text(f"{offset_s:+}\n")
        draft.chmod(0o644)
        draft.rename(self.path("/tmp/clock"))

    def start(self):
        variables = {
            "PATH": f"/mnt/bin:{PATH}",
            "LD_PRELOAD": f"/mnt/waits.so {faketime_library()}",
            "FAKETIME_TIMESTAMP_FILE": "/tmp/clock",
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        with open(self.directory / "daemon.err", "a") as errors:
            self.process = self.root.spawn(
                self.role,
                env=variables,
                start_new_session=True,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
        wait_until(lambda: self.daemon(self.role) or self.process.poll() is not None, self.role)

    def leads(self):
        """Returns whether this server listens, which only the leader does.

        It asks the kernel, because the server may be frozen.
        """
        sockets = Path(f"/proc/{self.pid}/net/tcp").read_text()
        return f":{PORT:04X} 00000000:0000 0A " in sockets

    def destroy(self):
        """Also replaces the small disk with a copy, so that its logs can still be read."""
        super().destroy()
        run("cp", "-a", self.disk, self.directory / "kept")
        run("umount", "--lazy", self.disk)
        os.rmdir(self.disk)
        (self.directory / "kept").rename(self.disk)


class Database:
    """A PostgreSQL and its synchronous standby, each on a host of its own."""

    name = DATABASE

    def __init__(self, site, cleanup):
        self.primary = Postgres(site.add_host("db1"))
        cleanup.callback(self.primary.close)
        self.standby = Postgres(site.add_host("db2"), standby_of=self.primary)
        cleanup.callback(self.standby.close)
        self.url = self.primary.new_database(self.standby)
        self.primary.replicate_synchronously()


class Site(Network):
    def __init__(self, directory):
        super().__init__(directory, ChaosHost)
        self.database = None
        self.servers = []
        # The hosts that run one of Torsion's daemons. The login host is last.
        self.daemon_hosts = []

    def leader(self):
        def only_leader():
            leading = [server for server in self.servers if server.leads()]
            return leading[0] if len(leading) == 1 else None

        return wait_until(only_leader, "one server to lead")


@contextmanager
def started_site(directory, *, on_postgres):
    """Yields a running cluster. On PostgreSQL, the cluster has a standby server too."""
    _make_common_files(directory / "mnt")
    site = Site(directory)
    with ExitStack() as cleanup:
        cleanup.callback(site.destroy)
        if on_postgres:
            site.database = Database(site, cleanup)
        site.start(site.database and site.database.url)
        site.set(_SETTINGS)
        site.servers.append(site.head)
        if on_postgres:
            _add_standby_server(site)
        site.daemon_hosts += site.servers
        token = site.token("--uses", "9")
        for name in (*_SLOTS, "login"):
            host = site.add_host(name, shared_homes=name != SPOOLING_NODE)
            role = ("--slots", str(_SLOTS[name])) if name in _SLOTS else ("--submit-only",)
            host.root.ok("torsion", "join", token, "--no-start", *role)
            site.daemon_hosts.append(host)
        site.admin.ok("torsion", "down")
        for host in site.daemon_hosts:
            host.start()
        for name in _SLOTS:
            site.wait_for_node(name)
        yield site


def _add_standby_server(site):
    spare, token = site.add_host("spare"), site.token("--standby")
    spare.root.ok("torsion", "join", token, "--no-start", "--listen", f"{spare.address}:{PORT}")
    site.servers.append(spare)
    # This process gets an address too, so that the observer can reach whichever server leads.
    site.plug_in("observer", os.getpid())
    run("ip", "address", "add", "10.77.0.200/24", "dev", "eth0")
    run("ip", "link", "set", "eth0", "up")


def _make_common_files(directory):
    """Makes what every host sees in /mnt: the ledgers, and the files that the daemons need."""
    directory.mkdir(0o755, parents=True)
    for user, uid in OWNERS.items():
        (directory / user).touch()
        (directory / user).chmod(0o666)
        os.chown(directory / user, uid, uid)
    compiler = ("gcc", "-shared", "-fPIC", "-xc", "-o", directory / "waits.so", "-")
    run(*compiler, input=_REAL_WAITS_SOURCE, umask=0o022)
    if criu := working_criu():
        # CRIU may come with a C library of its own, which libfaketime does not fit.
        (directory / "bin").mkdir(0o755)
        (directory / "bin/criu").write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec {criu} "$@"\n')
        (directory / "bin/criu").chmod(0o755)

"""The cluster under attack: five hosts, each with a small disk and a clock of its own."""

import glob
import os
import subprocess
import time
from contextlib import contextmanager

from tests.support.hosts import USERS, Host, Network, run
from tests.support.shell import wait_until

START_TIMEOUT_S = 3
_SETTINGS = (
    f"job_start_timeout = {START_TIMEOUT_S}, node_check_rate = 10, node_lost_timeout = 8,"
    " kill_delay = 1, keep_completed = 0"
)
SPOOLING_NODE = "n3"  # It has homes of its own, so its jobs' output must be delivered.
_SLOTS = {"n1": 16, "n2": 16, SPOOLING_NODE: 2}

# libfaketime 0.9.10 garbles waits until a time on the monotonic clock, which is how Python waits.
_TRUE_WAITS = b"""#include <dlfcn.h>
#define TRUE(name) int name(long a, long b, long c, long d) { \\
    static int (*own)(long, long, long, long); \\
    own = own ? own : dlsym(dlopen("libc.so.6", RTLD_LAZY), #name); \\
    return own(a, b, c, d); }
TRUE(clock_nanosleep) TRUE(pthread_cond_timedwait) TRUE(sem_clockwait)
"""


def now():
    """As /proc/uptime, which jobs read, and which no fault changes."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def faketime_library():
    return next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None)


class FrailHost(Host):
    """It mounts file systems, so it is only for a process with a mount namespace of its own."""

    def _make_files(self, users):
        super()._make_files(users)
        self.role = "pbs_server" if self.name == "head" else "pbs_mom"
        self.disk = self.folder / "var/spool"
        size = "768m" if self.name == "head" else "64m"
        run("mount", "-t", "tmpfs", "-o", f"size={size},mode=755", "disk", self.disk)
        self.set_clock(0)

    def set_clock(self, offset_s):
        (draft := self.path("/tmp/clock.new")).write_text(f"{offset_s:+}\n")
        draft.chmod(0o644)
        draft.rename(self.path("/tmp/clock"))

    def start(self):
        clock = {
            "LD_PRELOAD": f"/mnt/waits.so {faketime_library()}",
            "FAKETIME_TIMESTAMP_FILE": "/tmp/clock",
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        with open(self.folder / "daemon.err", "a") as errors:
            streams = {"stdout": subprocess.DEVNULL, "stderr": errors}
            self.process = self.root.spawn(self.role, env=clock, start_new_session=True, **streams)
        wait_until(lambda: self.daemon(self.role) or self.process.poll() is not None, self.role)

    def destroy(self):
        super().destroy()
        run("cp", "-a", self.disk, self.folder / "kept")
        run("umount", "--lazy", self.disk)
        os.rmdir(self.disk)
        (self.folder / "kept").rename(self.disk)


@contextmanager
def started_site(folder):
    (ledgers := folder / "mnt").mkdir(0o755)
    for user, uid in USERS.items():
        (ledgers / user).touch()
        (ledgers / user).chmod(0o666)
        os.chown(ledgers / user, uid, uid)
    run(
        "gcc",
        "-shared",
        "-fPIC",
        "-xc",
        "-o",
        ledgers / "waits.so",
        "-",
        input=_TRUE_WAITS,
        umask=0o022,
    )
    network = Network(folder, FrailHost)
    try:
        network.start()
        network.set(_SETTINGS)
        token = network.token("--uses", "9")
        for name in (*_SLOTS, "login"):
            host = network.add_host(name, shared_homes=name != SPOOLING_NODE)
            role = ("--slots", str(_SLOTS[name])) if name in _SLOTS else ("--submit-only",)
            host.root.ok("torsion", "join", token, "--no-start", *role)
        network.admin.ok("torsion", "down")
        for host in network.hosts:
            host.start()
        for name in _SLOTS:
            network.wait_for_node(name)
        yield network
    finally:
        network.destroy()

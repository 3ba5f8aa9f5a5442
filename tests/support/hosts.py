"""Hosts made of namespaces, on a bridge of their own, with their own users and files."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import torsion
from tests.support.shell import (
    COMMANDS,
    PROGRAMS,
    Shell,
    check_no_faults,
    find_processes,
    kill_all,
    remove_cgroups,
    wait_until,
)
from torsion.daemon import pid_lock
from torsion.node.host_info import cgroup_prefix
from torsion.state_directory import SYSTEM_STATE_DIRECTORY, StateDirectory

PORT = 15001
USERS = {"alice": 2001, "bob": 2002, "olga": 2003}
LAB_GROUP = 2100
PATH = f"{COMMANDS}:{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"
SUPPORT = Path(__file__).resolve().parent
# Every user of a test host must be able to reach these, if they exist.
INSTALLED = (
    sys.prefix,
    sys.base_prefix,
    Path(torsion.__file__).parents[1],
    PROGRAMS,
    SUPPORT.parents[1] / ".criu",
    SUPPORT.parents[1] / ".mpi",
)


def run(*words, **options):
    subprocess.run(list(map(str, words)), check=True, env={"PATH": PATH}, **options)


def hold_namespaces(*words):
    """Starts a process that holds new namespaces until its input closes.

    A test run that is killed therefore leaves none behind.
    """
    holder = subprocess.Popen(
        ["unshare", *map(str, words)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, umask=0o022
    )
    assert holder.stdout.readline() == b"ready\n"
    return holder


class Login(Shell):
    """A user's shell on a test host."""

    def __init__(self, host, user):
        home = "/tmp" if user == "root" else f"/home/{user}"
        variables = {"HOME": home, "LANG": "C.UTF-8", "PATH": PATH, "USER": user, "TERM": "dumb"}
        super().__init__(host.path(home), variables | {"TORSION_SYSLOG": ""})
        self._place = {"directory": home, "host_pid": host.pid}
        switch_user = ()
        if user != "root":
            self._place["user"] = user
            switch_user = ("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups")
        self.prefix = (*host.enter, *switch_user, "env", "-C", home)
        self._usual_prefix = self.prefix

    def _place_for_fork(self):
        return self._place if self.prefix == self._usual_prefix else None


class Host:
    """A set of namespaces with its own name, address, users and files."""

    def __init__(self, network, name, *, shared_homes, users=USERS):
        self.name = name
        self.directory = network.directory / f"{name}-{len(network.hosts)}"
        self.address = f"10.77.0.{len(network.hosts) + 1}"
        self.homes = network.directory / "home" if shared_homes else self.directory / "home"
        self._make_files(users)
        boot = (sys.executable, "-IS", SUPPORT / "boot.py", name, self.directory, self.homes)
        self._holder = hold_namespaces("--net", "--uts", "--mount", *boot, *INSTALLED)
        self.pid = self._holder.pid
        self.enter = ("nsenter", f"--target={self.pid}", "--net", "--uts", "--mount")
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        self.home = self.path(SYSTEM_STATE_DIRECTORY)
        self.root, self.alice, self.bob, self.olga = (
            Login(self, user) for user in ("root", *USERS)
        )
        network.plug_in(f"port{len(network.hosts)}", self.pid)
        self.ip(f"link set lo up\nlink set eth0 up\naddress add {self.address}/24 dev eth0")

    def _make_files(self, users):
        files = {
            "passwd": ["root:x:0:0::/root:/bin/bash"]
            + [f"{user}:x:{uid}:{uid}::/home/{user}:/bin/bash" for user, uid in users.items()],
            "group": ["root:x:0:", f"lab:x:{LAB_GROUP}:alice"]
            + [f"{user}:x:{uid}:" for user, uid in users.items()],
            "hosts": ["127.0.0.1 localhost", f"{self.address} {self.name}"],
            "nsswitch.conf": ["passwd: files", "group: files", "hosts: files"],
            "profile": ["PATH=/usr/bin:/bin"],
            "security/limits.conf": [],
        }
        for name, lines in files.items():
            path = self.directory / "etc" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines))
            path.chmod(0o644)
        for path, mode in ((self.directory / "tmp", 0o1777), (self.directory / "var/spool", 0o755)):
            path.mkdir(parents=True)
            path.chmod(mode)
        for user, uid in users.items():
            (self.homes / user).mkdir(0o700, parents=True, exist_ok=True)
            os.chown(self.homes / user, uid, uid)
        self.homes.chmod(0o755)
        if (common := self.directory.parent / "mnt").exists():
            (self.directory / "mnt").symlink_to(common)

    def path(self, inside):
        """Returns the path at which the test finds one of the host's own files."""
        inside = str(inside)
        if inside.startswith("/home/"):
            return self.homes / inside.removeprefix("/home/")
        return self.directory / inside.lstrip("/")

    def ip(self, commands):
        run(*self.enter, "ip", "-batch", "-", input=commands.encode())

    def cut_off(self, ports=PORT):
        """Silently drops the packets to and from the server's port, or the given ports."""
        drop = f"tcp dport {ports} drop; tcp sport {ports} drop"
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {drop}; }}"
            for hook in ("input", "output")
        ]
        rules = "\n".join(("table inet cut {", *chains, "}"))
        run(*self.enter, "nft", "-f", "-", input=rules.encode())

    def reconnect(self):
        run(*self.enter, "nft", "delete table inet cut")

    def script(self, name, text, mode=0o755):
        """Writes a script into mom_priv, and returns its path on the host."""
        path = self.home / "mom_priv" / name
        draft = path.with_name("draft")
        draft.write_text(f"#!/bin/bash\n{text}\n")
        draft.chmod(mode)
        draft.rename(path)
        return f"{SYSTEM_STATE_DIRECTORY}/mom_priv/{name}"

    def daemon(self, name="pbs_mom"):
        """Returns the daemon's process, or None if it is not running."""
        paths = StateDirectory(str(self.home))
        pid = pid_lock.holder(paths.server_lock if name == "pbs_server" else paths.mom_lock)
        with suppress(psutil.NoSuchProcess):
            return pid and psutil.Process(pid)
        return None

    def freeze(self):
        self.daemon().send_signal(signal.SIGSTOP)

    def thaw(self):
        self.daemon().send_signal(signal.SIGCONT)

    def kill(self, name="pbs_mom"):
        self.daemon(name).kill()
        wait_until(lambda: not self.daemon(name), f"{name} to die")

    def lose_power(self):
        """Kills every process, and makes the node believe that it has rebooted.

        The kernel's boot id cannot change, but a journal with a new identity means the same.
        """
        for process in self.processes():
            with suppress(psutil.Error):
                process.suspend()
        kill_all(self.processes)
        (self.home / "mom_priv/journal/identity").unlink(missing_ok=True)

    def processes(self, name=None):
        def is_here(directory):
            return os.readlink(f"{directory}/ns/net") == self._namespace

        found = []
        for process in find_processes(is_here):
            with suppress(psutil.Error):
                if process.pid != self.pid and name in (None, process.name()):
                    found.append(process)
        return found

    def log(self, kind="mom"):
        return "".join(path.read_text() for path in sorted(self.home.glob(f"{kind}_logs/*")))

    def destroy(self):
        kill_all(self.processes)
        for login in (self.root, self.alice, self.bob, self.olga):
            login.close()
        self._holder.communicate()


class Network:
    """A shared cluster: its server is on `head`, and other hosts join as a test needs them."""

    def __init__(self, directory, host_class=Host):
        self.directory = directory
        self.hosts = []
        self._host_class = host_class
        self._switch = hold_namespaces("--net", "sh", "-c", "echo ready; exec cat")
        self._ip("link add switch type bridge\nlink set switch up")

    def start(self, store=None):
        self.head = head = self.add_host("head")
        store_option = ("--store", store) if store else ()
        head.root.ok("torsion", "init", "--listen", f"{head.address}:{PORT}", *store_option)
        self.admin, self.alice, self.bob = head.root, head.alice, head.bob

    def plug_in(self, port, pid):
        """Connects a process's network namespace to the bridge, through a new `eth0`."""
        self._ip(
            f"link add {port} type veth peer eth0 netns {pid}\nlink set {port} master switch up"
        )

    def add_host(self, name, *, shared_homes=True, **options):
        self.hosts.append(self._host_class(self, name, shared_homes=shared_homes, **options))
        return self.hosts[-1]

    def token(self, *words):
        return self.admin.ok("torsion", "token", *words).strip()

    def add_node(self, name, *words, slots=4, **options):
        return self.join(self.add_host(name, **options), "--slots", str(slots), *words)

    def add_login_host(self, name, **options):
        return self.join(self.add_host(name, **options), "--submit-only")

    def join(self, host, *words):
        """Joins the host, and waits until it connects, which may outlast `torsion join`."""
        if "will join the server" in host.root.ok("torsion", "join", self.token(), *words):
            wait_until(lambda: "Torsion is up" in host.root.up(), f"{host.name} to connect")
        return host

    def set(self, settings):
        self.admin.qmgr(f"set server {settings}")

    def node(self, name):
        """Returns the node's attributes, as pbsnodes shows them."""
        lines = self.admin.ok("pbsnodes", name).splitlines()[1:]
        return dict(line.strip().split(" = ", 1) for line in lines if line)

    def wait_for_node(self, name, state="free"):
        def node_in_state():
            node = self.node(name)
            return node if node["state"] == state else None

        return wait_until(node_in_state, f"{name} to be {state}")

    def destroy(self):
        for host in self.hosts:
            host.destroy()
        self._switch.communicate()
        for host in self.hosts:
            remove_cgroups(cgroup_prefix(StateDirectory(SYSTEM_STATE_DIRECTORY), host.name))

    def check_no_faults(self):
        for host in self.hosts:
            check_no_faults(host.home)

    def _ip(self, commands):
        enter = ("nsenter", f"--target={self._switch.pid}", "--net")
        run(*enter, "ip", "-batch", "-", input=commands.encode())


@contextmanager
def started_network(directory, store=None):
    network = Network(directory)
    try:
        network.start(store)
        yield network
    finally:
        network.destroy()
    network.check_no_faults()

"""A real personal cluster."""

from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.shell import (
    COMMANDS,
    HOST,
    PROGRAMS,
    Shell,
    find_processes,
    is_alive,
    kill_all,
    remove_cgroups,
    wait_until,
)
from torsion.daemon import pid_lock
from torsion.node.host_info import cgroup_prefix
from torsion.state_directory import StateDirectory
from torsion.store.location import PostgresLocation


class ClusterOwner(Shell):
    """A user with a state directory, a home directory and a working directory of their own."""

    def __init__(self, directory, home=None):
        self.user_home = directory / "user"
        self.home = Path(home or directory / "state")
        self.paths = StateDirectory(str(self.home))
        variables = {
            "HOME": str(self.user_home),
            "LANG": "C.UTF-8",
            "PATH": f"{COMMANDS}:{PROGRAMS}:/usr/bin:/bin",
            "TMPDIR": str(directory),
            "TORSION_HOME": str(self.home),
            "TORSION_SYSLOG": "",
        }
        super().__init__(directory / "work", variables)
        self.work.mkdir(parents=True)
        self.user_home.mkdir()

    def accounting(self, kind=None):
        """Returns each accounting record's type, job id and fields."""
        records = []
        for path in sorted(Path(self.paths.accounting).iterdir()):
            for line in path.read_text().splitlines():
                _, letter, job_id, message = line.split(";", 3)
                if kind in (None, letter):
                    fields = dict(word.split("=", 1) for word in message.split())
                    records.append((letter, job_id, fields))
        return records

    def server_log(self):
        return "".join(path.read_text() for path in sorted(self.home.glob("server_logs/*")))


class Cluster(ClusterOwner):
    """The owner of a personal cluster with real daemons."""

    logins = False

    def __init__(self, directory, home=None, new_store=lambda: None):
        super().__init__(directory, home)
        self._new_store = new_store

    def up(self, *words, **options):
        """Runs `torsion up`. A new cluster skips the slow logins, unless `logins` is set."""
        is_new = not Path(self.paths.server_priv).exists()
        if not self.home.exists() and (url := self._new_store()):
            self.home.mkdir(0o700, parents=True)
            Path(self.paths.server_priv).mkdir(0o700)
            Path(self.paths.store_location).write_bytes(PostgresLocation(url).text())
        output = super().up(*words, **options)
        if is_new and not self.logins:
            self.qmgr("set server login_shell = never")
        return output

    def daemon(self, name):
        pid = pid_lock.holder(
            self.paths.server_lock if name == "pbs_server" else self.paths.mom_lock
        )
        with suppress(psutil.NoSuchProcess):
            return pid and psutil.Process(pid)
        return None

    def kill(self, name):
        daemon = self.daemon(name)
        daemon.kill()
        wait_until(lambda: not is_alive(daemon) and not self.daemon(name), f"{name} to die")

    def mails(self):
        return [path.read_text() for path in sorted(self.home.glob("mail/[0-9]*"))]

    def processes(self, wanted=lambda _: True):
        """Returns the cluster's live processes, which all inherit its TORSION_HOME."""
        variable = b"TORSION_HOME=" + bytes(self.home)

        def has_variable(directory):
            with open(f"{directory}/environ", "rb", buffering=0) as file:
                return b"\0%b\0" % variable in b"\0" + file.read()

        found = []
        for process in find_processes(has_variable):
            with suppress(psutil.Error, OSError):
                if wanted(process):
                    found.append(process)
        return found

    def await_nothing_left(self):
        """Waits until no job has a process, image, TMPDIR or journal left."""

        def leftovers():
            daemons = ("pbs_server", "pbs_mom", "pbs_forkserver", "pbs_nursery", "pbs_shepherd")
            patterns = ("checkpoint/*", "mom_priv/journal/*-*", "undelivered/*")
            with suppress(psutil.Error):
                found = [process for process in self.processes() if process.name() not in daemons]
                for pattern in patterns:
                    found += self.home.glob(pattern)
                found += self.work.parent.glob("torsion.*")
                return found
            return ["a process that has just ended"]

        try:
            wait_until(lambda: not leftovers(), "all to be cleared away")
        except AssertionError:
            raise AssertionError(f"left over: {leftovers()}") from None

    def destroy(self):
        kill_all(self.processes)
        self.close()
        remove_cgroups(cgroup_prefix(self.paths, HOST))

"""A PostgreSQL of the tests' own."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.support.shell import wait_until
from torsion.protocol.tls.certificates import Authority, new_authority

# TORSION_TEST_STORE=postgresql puts the clusters of all tests on it.
FOR_ALL_TESTS = os.environ.get("TORSION_TEST_STORE") == "postgresql"


def postgres_programs():
    """Returns the directory of PostgreSQL's programs, or None."""
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
    initdb = next(filter(None, found), None)
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    """A PostgreSQL on a socket that all test hosts see and, given a host, on its addresses."""

    def __init__(self, host=None, *, standby_of=None):
        self._programs = postgres_programs() or pytest.skip("needs PostgreSQL")
        self.host, self._names = host, count()
        self.directory = Path(tempfile.mkdtemp(prefix="torsion-pg-", dir="/var/tmp"))
        self._as_its_user = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            ids = (f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}")
            self._as_its_user = ["setpriv", *ids, "--clear-groups"]
        if standby_of:
            self._copy(standby_of)
        else:
            options = ("--username=torsion", "--auth=trust", "--encoding=UTF8", "--no-locale")
            self._make_data("initdb", *options)
            with open(self.directory / "data/pg_hba.conf", "a") as file:
                file.write("host all all 10.77.0.0/24 trust\n")
        self.start()

    def start(self):
        host, directory = self.host, self.directory
        words = [self._programs / "postgres", "-D", directory / "data", "-k", directory]
        words += ["-h", f"{host.address},127.0.0.1" if host else ""]
        inside = ["nsenter", *host.enter[1:3]] if host else []
        with open(directory / "log", "a") as log:
            self._process = subprocess.Popen(
                [*inside, *self._as_its_user, *words], stdout=log, stderr=log, cwd="/"
            )
        ready = [self._programs / "pg_isready", "--quiet", "--host", directory]
        wait_until(lambda: not subprocess.run(ready).returncode, "PostgreSQL to start")

    def stop(self, *, cleanly=False):
        """Stops the server, as in a crash unless `cleanly` is set."""
        self._process.send_signal(signal.SIGINT if cleanly else signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def frozen(self, backend_pid=None):
        """Stops all its processes, or one. The kernel goes on acknowledging their packets."""
        postmaster = psutil.Process(self._process.pid)
        stopped = []
        try:
            if backend_pid is None:
                postmaster.suspend()
                stopped.append(postmaster)
                wait_until(lambda: postmaster.status() == psutil.STATUS_STOPPED)
            for child in postmaster.children():
                if backend_pid in (None, child.pid):
                    with suppress(psutil.NoSuchProcess):
                        child.suspend()
                        stopped.append(child)
            yield
        finally:
            for process in stopped:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def follow(self, primary):
        """Turns this stopped server into a streaming standby of the primary."""
        shutil.rmtree(self.directory / "data")
        self._copy(primary)
        self.start()

    def configure(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        wait_until(lambda: self.sql(f"SHOW {name}") == [(value,)], f"{name} to be {value}")

    def offer_ssl(self):
        """Turns SSL on, with a certificate that no client trusts."""
        path = self.directory / "data/server.pem"
        path.write_bytes(Authority(new_authority("database")).peer_identity("database"))
        path.chmod(0o600)
        shutil.chown(path, self.directory.stat().st_uid)
        for name in ("ssl_cert_file", "ssl_key_file"):
            self.configure(name, path.name)
        self.configure("ssl", "on")

    def replicate_synchronously(self):
        self.configure("synchronous_standby_names", "*")
        in_step = (
            "SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"
        )
        wait_until(lambda: self.sql(in_step), "the standby to catch up")

    def new_database(self, *standbys):
        """Creates a database and returns its URL, which names the standbys too."""
        name = f"cluster{next(self._names)}"
        self.sql(f"CREATE DATABASE {name}")
        if self.host:
            addresses = ",".join(server.host.address for server in (self, *standbys))
            return f"postgresql://torsion:hush@{addresses}/{name}?sslmode=disable"
        directories = ",".join(str(server.directory) for server in (self, *standbys))
        return f"postgresql:///{name}?host={directories}&user=torsion"

    def sql(self, query, url="/postgres"):
        name = url.partition("?")[0].rpartition("/")[2]
        with psycopg.connect(
            host=str(self.directory), user="torsion", dbname=name, autocommit=True
        ) as connection:
            cursor = connection.execute(query)
            return None if cursor.rownumber is None else cursor.fetchall()

    def close(self):
        self.stop()
        shutil.rmtree(self.directory)

    def _copy(self, primary):
        source = (f"--host={primary.directory}", "--username=torsion")
        self._make_data("pg_basebackup", *source, "--checkpoint=fast", "--write-recovery-conf")

    def _make_data(self, program, *options):
        words = [self._programs / program, *options, "--no-sync", "-D", self.directory / "data"]
        subprocess.run([*self._as_its_user, *words], check=True, capture_output=True, cwd="/")

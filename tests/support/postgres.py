"""A PostgreSQL of the tests' own."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg
import pytest

from tests.support.shell import wait_until

# TORSION_TEST_STORE=postgresql puts the clusters of all tests on it.
FOR_ALL_TESTS = os.environ.get("TORSION_TEST_STORE") == "postgresql"


class Postgres:
    """On a socket that every test host can see or, given a host, on that host's address."""

    def __init__(self, host=None):
        found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
        if not (initdb := next(filter(None, found), None)):
            pytest.skip("needs PostgreSQL")
        self._programs, self._host, self._names = Path(initdb).resolve().parent, host, count()
        self.folder = Path(tempfile.mkdtemp(prefix="torsion-pg-", dir="/var/tmp"))
        self._as_its_user = []
        if os.geteuid() == 0:  # Which it refuses to run as.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            ids = (f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}")
            self._as_its_user = ["setpriv", *ids, "--clear-groups"]
        options = [
            "--username=torsion",
            "--auth=trust",
            "--no-sync",
            "--encoding=UTF8",
            "--no-locale",
        ]
        words = [*self._as_its_user, initdb, *options, self.folder / "data"]
        subprocess.run(words, check=True, capture_output=True, cwd="/")
        with open(self.folder / "data/pg_hba.conf", "a") as file:
            file.write("host all all 10.77.0.0/24 trust\n")
        self.start()

    def start(self):
        host, folder = self._host, self.folder
        words = [self._programs / "postgres", "-D", folder / "data", "-k", folder]
        words += ["-h", host.address if host else ""]
        inside = ["nsenter", *host.enter[1:3]] if host else []
        with open(folder / "log", "a") as log:
            self._process = subprocess.Popen(
                [*inside, *self._as_its_user, *words], stderr=log, cwd="/"
            )
        ready = [self._programs / "pg_isready", "--quiet", "--host", folder]
        wait_until(lambda: not subprocess.run(ready).returncode, "PostgreSQL to start")

    def stop(self):
        """As in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        """Returns its URL."""
        self.sql(f"CREATE DATABASE {(name := f'cluster{next(self._names)}')}")
        if self._host:
            return f"postgresql://torsion:hush@{self._host.address}/{name}"
        return f"postgresql:///{name}?host={self.folder}&user=torsion"

    def sql(self, query, url="/postgres"):
        name = url.partition("?")[0].rpartition("/")[2]
        with psycopg.connect(
            host=str(self.folder), user="torsion", dbname=name, autocommit=True
        ) as link:
            found = link.execute(query)
            return found.fetchall() if found.description else None

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

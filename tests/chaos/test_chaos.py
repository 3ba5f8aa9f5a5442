"""A short chaos run, and checks that the breakages work."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.breakages import BREAKAGES
from tests.chaos.faults import DATABASE_FAULTS, FAILOVERS
from tests.chaos.site import faketime_library
from tests.support.checkpoints import working_criu
from tests.support.postgres import postgres_programs
from tests.support.releases import edited


@pytest.fixture
def chaos(namespaces, request, tmp_path):
    if not faketime_library() or not shutil.which("gcc"):
        pytest.skip("needs Debian's faketime, and gcc")

    def run(*words):
        command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-m", "tests.chaos", *words]
        return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)

    return run


def test_every_promise_holds_under_every_kind_of_fault(chaos):
    if not postgres_programs():
        pytest.skip("needs PostgreSQL")
    # The two runs go side by side, because each spends most of its time waiting for faults to end.
    with ThreadPoolExecutor() as threads:
        sqlite = threads.submit(chaos, "--store", "sqlite", "--jobs", "1500", "--faults", "18")
        postgres = threads.submit(chaos, "--store", "postgresql", "--jobs", "500", "--faults", "7")
    for result in (sqlite.result(), postgres.result()):
        assert result.stdout.endswith("\n0 violations\n"), result.stdout + result.stderr
    report = sqlite.result().stdout + postgres.result().stdout
    assert re.search(r"^1\d{3} jobs and 18 faults .* on SQLite", report, re.MULTILINE)
    assert [kind for kind in (*FAILOVERS, *DATABASE_FAULTS) if kind not in report] == []
    assert not working_criu() or re.search(r" [1-9]\d* by CRIU", report)


def test_the_checker_notices_an_order_that_never_expires(chaos):
    result = chaos("--jobs", "0", "--faults", "4", "--break", "start-deadline")
    assert result.returncode == 1 and "began on an order that had expired" in result.stdout, result


@pytest.mark.parametrize("name", BREAKAGES)
def test_each_breakage_still_fits_the_code(name):
    for file, old, new in BREAKAGES[name].edits:
        assert compile(edited(file, old, new), file, "exec")

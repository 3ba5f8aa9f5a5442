"""A minute of what `make chaos` does."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.chaos.breakages import BREAKAGES
from tests.chaos.site import faketime_library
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
    result = chaos("--jobs", "2000", "--faults", "25")
    assert result.stdout.endswith("\n0 violations\n"), result.stdout + result.stderr
    assert re.search(r"^2\d{3} jobs and 25 faults", result.stdout, re.MULTILINE)


def test_the_checker_notices_an_order_that_never_expires(chaos):
    result = chaos("--jobs", "0", "--faults", "2", "--break", "start-deadline")
    assert result.returncode == 1 and "began on an order that had expired" in result.stdout, result


@pytest.mark.parametrize("name", BREAKAGES)
def test_each_breakage_still_fits_the_code(name):
    for file, old, new in BREAKAGES[name].edits:
        assert compile(edited(file, old, new), file, "exec")

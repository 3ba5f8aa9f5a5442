"""Asking `torsion doctor`."""

import json

from tests.support.shell import wait_until


def findings(shell):
    result = shell.run("torsion", "doctor", "--json")
    found = json.loads(result.stdout)
    assert result.returncode == any(it["serious"] for it in found)
    assert all(it["cause"] and it["remedy"] for it in found)
    return found


def await_finding(shell, subject, cause, remedy="", *, serious=True):
    seen = []

    def matching():
        seen[:] = findings(shell)
        return [it for it in seen if subject in it["subject"] and cause in it["cause"]]

    try:
        first, *_ = wait_until(matching)
    except AssertionError:
        raise AssertionError(f"{cause!r} of {subject} is not among {seen}") from None
    assert remedy in first["remedy"] and first["serious"] == serious, first


def await_health(shell):
    wait_until(lambda: not any(it["serious"] for it in findings(shell)), "the problems to go")

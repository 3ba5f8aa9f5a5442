"""Asking `torsion doctor`."""

import json

from tests.support.shell import wait_until


def findings(shell):
    result = shell.run("torsion", "doctor", "--json")
    found = json.loads(result.stdout)
    assert result.returncode == any(finding["serious"] for finding in found)
    assert all(finding["cause"] and finding["remedy"] for finding in found)
    return found


def await_finding(shell, subject, cause, remedy="", *, serious=True):
    seen = []

    def matching():
        seen[:] = findings(shell)
        return [
            finding
            for finding in seen
            if subject in finding["subject"] and cause in finding["cause"]
        ]

    try:
        first, *_ = wait_until(matching)
    except AssertionError:
        raise AssertionError(f"{cause!r} of {subject} is not among {seen}") from None
    assert remedy in first["remedy"] and first["serious"] == serious, first


def await_health(shell):
    wait_until(
        lambda: not any(finding["serious"] for finding in findings(shell)), "the problems to go"
    )

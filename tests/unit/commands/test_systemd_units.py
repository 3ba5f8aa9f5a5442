"""Units are written for the systemd that the host has."""

import os

import pytest

from torsion.commands.torsion.service import autostart, systemd_units
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory


def unit_for(refused, tmp_path, monkeypatch):
    """With a stand-in for systemd-run that fails on any option which matches the pattern."""
    program = tmp_path / "systemd-run"
    program.write_text(f"#!/bin/sh\nfor word; do case $word in {refused}) exit 1;; esac; done\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    home, accepted = StateDirectory(str(tmp_path)), autostart.scope_options
    return systemd_units.text_of(home, "pbs_mom", "system", ["pbs_mom"], {}, accepted=accepted)


def test_a_new_systemd_gets_every_option(tmp_path, monkeypatch, capsys):
    unit = unit_for("--none", tmp_path, monkeypatch)
    assert all(option in unit for option in (*systemd_units.IN_OWN_SCOPE, "--property=Before="))
    assert capsys.readouterr().err == ""


def test_that_of_centos_7_gets_those_that_it_knows(tmp_path, monkeypatch, capsys):
    unit = unit_for("--collect|*=After=*|*=Before=*|*=TasksMax=*", tmp_path, monkeypatch)
    wanted = '--scope --quiet --property=Delegate=yes "--description=Torsion jobs" pbs_mom\n'
    assert f"systemd-run {wanted}" in unit
    assert "-c shutdown" in capsys.readouterr().err


def test_one_that_makes_no_scope_is_refused(tmp_path, monkeypatch):
    with pytest.raises(PbsError, match="systemd-run --scope"):
        unit_for("--scope", tmp_path, monkeypatch)

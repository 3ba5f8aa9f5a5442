"""A unit uses only the options that the host's systemd accepts."""

import os

import pytest

from torsion.commands.torsion.service import autostart, systemd_units
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory


def unit_when_refusing(pattern, tmp_path, monkeypatch):
    """Returns pbs_mom's unit for a fake systemd-run that refuses the options that match."""
    program = tmp_path / "systemd-run"
    program.write_text(f"#!/bin/sh\nfor word; do case $word in {pattern}) exit 1;; esac; done\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    state_dir = StateDirectory(str(tmp_path))
    return systemd_units.unit_text(
        state_dir,
        "pbs_mom",
        "system",
        ["pbs_mom"],
        {},
        filter_scope_options=autostart.scope_options,
    )


def test_a_new_systemd_gets_every_option(tmp_path, monkeypatch, capsys):
    unit = unit_when_refusing("--none", tmp_path, monkeypatch)
    wanted = (*systemd_units.OWN_SCOPE_OPTIONS, "--property=Before=")
    assert all(option in unit for option in wanted)
    assert capsys.readouterr().err == ""


def test_the_systemd_of_centos_7_gets_only_the_options_that_it_knows(tmp_path, monkeypatch, capsys):
    unit = unit_when_refusing("--collect|*=After=*|*=Before=*|*=TasksMax=*", tmp_path, monkeypatch)
    wanted = '--scope --quiet --property=Delegate=yes "--description=Torsion jobs" pbs_mom\n'
    assert f"systemd-run {wanted}" in unit
    assert "-c shutdown" in capsys.readouterr().err


def test_a_systemd_that_makes_no_scope_is_refused(tmp_path, monkeypatch):
    with pytest.raises(PbsError, match="systemd-run --scope"):
        unit_when_refusing("--scope", tmp_path, monkeypatch)

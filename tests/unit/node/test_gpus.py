"""Which GPUs a node offers, given nvidia-smi's output and its own CUDA_VISIBLE_DEVICES."""

import os
from types import SimpleNamespace

import pytest

from tests.support.gpus import MISMATCH, NO_DRIVER, listing
from torsion.model.run import Allocation
from torsion.model.settings import Hardware, Node
from torsion.node import gpus
from torsion.node.launch import job_environment
from torsion.pbs.inherited_variables import users_own
from torsion.protocol.node_messages import NodeSettings
from torsion.state_directory import StateDirectory


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes the Gpus of a new pbs_mom with this CUDA_VISIBLE_DEVICES, in one state directory."""
    state_dir = StateDirectory(str(tmp_path))
    os.mkdir(state_dir.mom_priv)
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path / "pci")

    def start_mom(given=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if given is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
        return gpus.Gpus(state_dir)

    return start_mom


def offered(node_gpus, declared=None):
    hardware = Hardware(1, 1, 1, gpus=node_gpus.count, given_gpus=node_gpus.given_numbers)
    return Node("n1", gpus=declared, hardware=hardware).gpu_numbers


@pytest.mark.parametrize(
    ("given", "numbers"),
    [
        (None, (0, 1, 2, 3)),
        ("all", (0, 1, 2, 3)),
        ("2,3", (2, 3)),
        ("3, 1,", (1, 3)),
        ("GPU-2bcdef01-2345,GPU-0b", (0, 2)),
        ("1,7,2", (1,)),
        ("1,1", (1,)),
        ("0,-1,1", (0,)),
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("GPU-", ()),
        ("MIG-12", ()),
        ("9" * 5000, ()),
    ],
)
def test_only_the_given_gpus_are_offered(start, given, numbers):
    node_gpus = start(given)
    assert node_gpus.record_listing(0, listing(4)) == ""
    assert offered(node_gpus) == numbers


def test_declaring_gpus_adds_none_to_those_given(start):
    node_gpus = start("2,3")
    assert (node_gpus.record_no_program(), offered(node_gpus)) == ("", ())
    assert (offered(node_gpus, declared=4), offered(node_gpus, declared=1)) == ((2, 3), (2,))


def test_a_restart_keeps_the_restriction_until_it_is_changed(start, tmp_path, monkeypatch):
    start("2,3").record_listing(0, listing(4))
    after_restarts = [offered(start(given)) for given in (None, "1", None, "", None, "all", None)]
    assert after_restarts == [(2, 3), (1,), (1,), (), (), (0, 1, 2, 3), (0, 1, 2, 3)]
    monkeypatch.setenv("PBS_NODEFILE", f"{tmp_path}/aux/1.desk")
    assert offered(start("0")) == (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        (18, [MISMATCH]),
        (1, []),
        (-11, []),
        (0, ["garbage"]),
        (0, listing(3)[1:]),
        (0, [*listing(1), "Unable to determine the device handle for GPU1: Unknown Error"]),
    ],
)
def test_a_failed_count_is_trouble_however_often_it_is_tried(start, code, lines):
    node_gpus = start()
    assert all("cannot count its GPUs" in node_gpus.record_listing(code, lines) for _ in range(10))
    assert (node_gpus.record_listing(14, [*listing(2), "WARNING: infoROM"]), node_gpus.count) == (
        "",
        2,
    )


def listing_without(lost):
    uuids = [line.partition(", ")[2] for line in listing(5)]
    del uuids[lost]
    return [f"{number}, {uuid}" for number, uuid in enumerate(uuids)]


@pytest.mark.parametrize("given_at_restart", [None, "2,3"])
@pytest.mark.parametrize(("lost", "numbers"), [(0, (1, 2)), (2, (2,)), (3, (2,))])
def test_the_given_gpus_are_followed_when_their_numbers_change(
    start, caplog, lost, numbers, given_at_restart
):
    start("2,3").record_listing(0, listing(5))
    assert not caplog.text
    node_gpus = start(given_at_restart)
    assert (node_gpus.record_listing(0, listing_without(lost)), offered(node_gpus)) == ("", numbers)
    assert "its GPUs have changed since it was given" in caplog.text
    node_gpus = start()
    assert (node_gpus.record_listing(0, listing(5)), offered(node_gpus)) == ("", (2, 3))


def test_a_new_value_refers_to_the_present_numbers_of_the_gpus(start):
    start("2,3").record_listing(0, listing(5))
    start("all")
    node_gpus = start("2,3")
    assert (node_gpus.record_listing(0, listing_without(0)), offered(node_gpus)) == ("", (2, 3))


def test_a_machine_without_a_gpu_needs_no_driver(start):
    assert start().record_listing(6, ["No devices were found"]) == ""
    node_gpus = start()
    assert [bool(node_gpus.record_listing(9, [NO_DRIVER])) for _ in range(4)] == [True] * 3 + [
        False
    ]
    assert start().record_listing(9, [NO_DRIVER]) == ""


@pytest.mark.parametrize(
    ("driver", "is_healthy"), [("", False), ("nvidia", False), ("nouveau", True)]
)
def test_a_gpu_without_a_working_driver_is_trouble(start, tmp_path, driver, is_healthy):
    device = tmp_path / "pci/0000:3b:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    if driver:
        (tmp_path / driver).mkdir()
        (device / "driver").symlink_to(tmp_path / driver)
    node_gpus = start()
    assert ([node_gpus.record_listing(9, [NO_DRIVER]) for _ in range(9)][-1] == "") == is_healthy


def test_a_node_that_had_gpus_does_not_quietly_lose_them(start):
    start().record_listing(0, listing(2))
    node_gpus = start()
    assert "it had 2" in node_gpus.record_no_program()
    assert "it had 2" in node_gpus.record_listing(6, ["No devices were found"])
    assert all(node_gpus.record_listing(9, [NO_DRIVER]) for _ in range(9)) and node_gpus.count == 2
    start("").record_given_none()
    assert start("all").record_no_program() == ""


@pytest.mark.parametrize(
    ("shared", "given", "allocated", "exclusive", "submitted", "visible"),
    [
        (True, None, (1,), False, b"0", b"1"),
        (True, None, (), False, b"0", b""),
        (True, None, (), True, b"", b"0,1,2,3"),
        (True, "2,3", (), True, b"0", b"2,3"),
        (True, "", (), False, b"0", b""),
        (True, "", (), True, None, b""),
        (False, None, (), False, b"1", None),
        (False, "2,3", (3,), False, b"2", b"3"),
        (False, "2,3", (), False, None, b"2,3"),
        (False, "2,3", (), False, b"0,2", b"2,3"),
        (False, "2,3", (), False, b"3", b"3"),
        (False, "2,3", (), False, b"", b""),
        (False, "", (), False, b"0", b""),
        (False, "MIG-12", (), False, b"0", b"MIG-12"),
    ],
)
def test_which_gpus_are_visible_to_a_job(
    start, shared, given, allocated, exclusive, submitted, visible
):
    node_gpus = start(given)
    node_gpus.record_listing(0, listing(4))
    host = SimpleNamespace(
        shared=shared, gpus=node_gpus, settings=NodeSettings(gpus=node_gpus.count)
    )
    own = Allocation("n1", (0,), gpus=allocated, exclusive=exclusive)
    exported = {} if submitted is None else {b"CUDA_VISIBLE_DEVICES": submitted}
    chosen = job_environment.for_gpus(SimpleNamespace(allocations=(own,), rank=0), exported, host)
    assert chosen.get(b"CUDA_VISIBLE_DEVICES") == visible
    assert users_own(chosen) == {}

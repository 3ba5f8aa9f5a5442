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
    """Starts counting in one home, as a new pbs_mom with this CUDA_VISIBLE_DEVICES would."""
    home = StateDirectory(str(tmp_path))
    os.mkdir(home.mom_priv)
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path / "pci")

    def started(given=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if given is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
        return gpus.Gpus(home)

    return started


def offered(cards, declared=None):
    hardware = Hardware(1, 1, 1, gpus=cards.count, given_gpus=cards.given_numbers)
    return Node("n1", gpus=declared, hardware=hardware).gpu_numbers


@pytest.mark.parametrize(
    ("given", "numbers"),
    [
        *((None, (0, 1, 2, 3)), ("all", (0, 1, 2, 3)), ("2,3", (2, 3)), ("3, 1,", (1, 3))),
        *(("GPU-2bcdef01-2345,GPU-0b", (0, 2)), ("1,7,2", (1,)), ("1,1", (1,)), ("0,-1,1", (0,))),
        *(("", ()), ("-1", ()), ("NoDevFiles", ()), ("GPU-", ()), ("MIG-12", ()), ("9" * 5000, ())),
    ],
)
def test_only_the_given_cards_are_offered(start, given, numbers):
    cards = start(given)
    assert cards.note_listing(0, listing(4)) == ""
    assert offered(cards) == numbers


def test_declaring_gpus_adds_none_to_those_given(start):
    cards = start("2,3")
    assert (cards.note_no_program(), offered(cards)) == ("", ())
    assert (offered(cards, declared=4), offered(cards, declared=1)) == ((2, 3), (2,))


def test_a_restart_keeps_the_restriction_until_it_is_changed(start, tmp_path, monkeypatch):
    start("2,3").note_listing(0, listing(4))
    assert [offered(start(given)) for given in (None, "1", None, "", None, "all", None)] == [
        *((2, 3), (1,), (1,), (), ()),
        *((0, 1, 2, 3), (0, 1, 2, 3)),
    ]
    monkeypatch.setenv("PBS_NODEFILE", f"{tmp_path}/aux/1.desk")
    assert offered(start("0")) == (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        *((18, [MISMATCH]), (1, []), (-11, []), (0, ["garbage"]), (0, listing(3)[1:])),
        (0, [*listing(1), "Unable to determine the device handle for GPU1: Unknown Error"]),
    ],
)
def test_a_failed_count_is_trouble_however_often_it_is_tried(start, code, lines):
    cards = start()
    assert all("cannot count its GPUs" in cards.note_listing(code, lines) for _ in range(10))
    assert (cards.note_listing(14, [*listing(2), "WARNING: infoROM"]), cards.count) == ("", 2)


def without_card(lost):
    uuids = [line.partition(", ")[2] for line in listing(5)]
    del uuids[lost]
    return [f"{number}, {uuid}" for number, uuid in enumerate(uuids)]


@pytest.mark.parametrize("again", [None, "2,3"])
@pytest.mark.parametrize(("lost", "numbers"), [(0, (1, 2)), (2, (2,)), (3, (2,))])
def test_the_given_cards_are_followed_when_their_numbers_change(
    start, caplog, lost, numbers, again
):
    start("2,3").note_listing(0, listing(5))
    assert not caplog.text
    cards = start(again)
    assert (cards.note_listing(0, without_card(lost)), offered(cards)) == ("", numbers)
    assert "its GPUs have changed since it was given" in caplog.text
    cards = start()
    assert (cards.note_listing(0, listing(5)), offered(cards)) == ("", (2, 3))


def test_another_value_is_read_by_the_numbers_of_the_day(start):
    start("2,3").note_listing(0, listing(5))
    start("all")
    cards = start("2,3")
    assert (cards.note_listing(0, without_card(0)), offered(cards)) == ("", (2, 3))


def test_a_machine_without_a_card_needs_no_driver(start):
    assert start().note_listing(6, ["No devices were found"]) == ""
    cards = start()
    assert [bool(cards.note_listing(9, [NO_DRIVER])) for _ in range(4)] == [True] * 3 + [False]
    assert start().note_listing(9, [NO_DRIVER]) == ""


@pytest.mark.parametrize(("driver", "is_fit"), [("", False), ("nvidia", False), ("nouveau", True)])
def test_a_card_without_a_working_driver_is_trouble(start, tmp_path, driver, is_fit):
    (card := tmp_path / "pci/0000:3b:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    if driver:
        (tmp_path / driver).mkdir()
        (card / "driver").symlink_to(tmp_path / driver)
    cards = start()
    assert ([cards.note_listing(9, [NO_DRIVER]) for _ in range(9)][-1] == "") == is_fit


def test_a_node_that_had_cards_does_not_quietly_lose_them(start):
    start().note_listing(0, listing(2))
    cards = start()
    assert "it had 2" in cards.note_no_program()
    assert "it had 2" in cards.note_listing(6, ["No devices were found"])
    assert all(cards.note_listing(9, [NO_DRIVER]) for _ in range(9)) and cards.count == 2
    start("").note_unneeded()
    assert start("all").note_no_program() == ""


@pytest.mark.parametrize(
    ("shared", "given", "allotted", "exclusive", "submitted", "visible"),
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
def test_what_a_job_sees(start, shared, given, allotted, exclusive, submitted, visible):
    cards = start(given)
    cards.note_listing(0, listing(4))
    site = SimpleNamespace(shared=shared, gpus=cards, settings=NodeSettings(gpus=cards.count))
    own = Allocation("n1", (0,), gpus=allotted, exclusive=exclusive)
    exported = {} if submitted is None else {b"CUDA_VISIBLE_DEVICES": submitted}
    chosen = job_environment.for_gpus(SimpleNamespace(allotments=(own,), rank=0), exported, site)
    assert chosen.get(b"CUDA_VISIBLE_DEVICES") == visible
    assert users_own(chosen) == {}

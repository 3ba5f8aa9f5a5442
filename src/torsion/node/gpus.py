"""Which GPUs this node may hand out. Cards have the numbers that nvidia-smi gives them."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from torsion.daemon import given_gpus, state_directory_setup
from torsion.model.node_maxima import MOST_GPUS
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)

PROGRAM = "nvidia-smi"
QUERY = ("--query-gpu=index,uuid", "--format=csv,noheader")
PCI_DEVICES = Path("/sys/bus/pci/devices")
# These are exit codes from nvidia-smi's manual. A corrupt infoROM does not spoil the listing.
_LISTED, _NO_DEVICES, _NO_DRIVER = (0, 14), (0, 6), (9, 12)
# Some virtual machines do not show their cards on the bus, so a driver gets time to load.
_TRIES_WITHOUT_DRIVER = 4
_CARD_LINE = re.compile(r"\s*([0-9]{1,9})\s*(?:,\s*([^\s,]*).*)?")
_MEANT_AS_NONE = ("", "-1", "none", "NoDevFiles")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class _Choice(msgspec.Struct):
    """The cards that a value of CUDA_VISIBLE_DEVICES named when it was first given."""

    given: bytes
    uuids: list[str]


class Gpus:
    def __init__(self, home: StateDirectory) -> None:
        self._path = f"{home.mom_priv}/found_gpus.json"
        self.given = given_gpus.remember(home)
        # Until they have been counted, it reports those of its last count, so jobs wait for them.
        self._uuids: list[str] = []
        self._counted_before = False
        with suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
            self._uuids = msgspec.json.decode(file.read(), type=list[str])[:MOST_GPUS]
            self._counted_before = True
        self._choice_path = f"{home.mom_priv}/chosen_gpus.json"
        self._chosen_uuids = self._load_choice()
        self._failures = 0
        # True while it presumes, for lack of a driver, that there are no cards.
        self.lacks_driver = False

    @property
    def wants_none(self) -> bool:
        """True for an empty value, and for others that name no card, such as -1."""
        return self.given != given_gpus.ALL and not re.match(r"\s*([0-9]|GPU-)", self.given)

    @property
    def given_numbers(self) -> tuple[int, ...] | None:
        """None if it may hand out any card."""
        if self.given == given_gpus.ALL:
            return None
        if not self._chosen_uuids:
            return self.numbers_in(self.given)
        return tuple(self._uuids.index(uuid) for uuid in self._chosen_uuids if uuid in self._uuids)

    @property
    def count(self) -> int:
        if not self._uuids or (numbers := self.given_numbers) is None:
            return len(self._uuids)
        return len(numbers)

    def numbers_in(self, value: str) -> tuple[int, ...]:
        """Reads CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no card."""
        numbers: list[int] = []
        for entry in value.split(","):
            number = self._number_of(entry.strip())
            if number is None or number in numbers:
                break
            numbers.append(number)
        return tuple(numbers)

    def note_unneeded(self) -> None:
        """It was given no card, so whatever it found earlier no longer matters."""
        if self._uuids:
            self._store([])
        if self.given.strip() not in _MEANT_AS_NONE:
            cause = "names a MIG device" if "MIG-" in self.given else "names no card"
            text = "%s is %r, which %s, so it offers no GPUs; give it whole cards by number or UUID"
            log.warning(text, given_gpus.VARIABLE, self.given[:200], cause)

    def note_no_program(self) -> str:
        """Returns why the node is unfit, or nothing."""
        return self._none_found(f"there is no {PROGRAM} on the PATH of pbs_mom")

    def note_listing(self, code: int, lines: list[str]) -> str:
        """Takes nvidia-smi's exit code and output. Returns why the node is unfit, or nothing."""
        lines = [line for line in lines if line.strip()]
        if code in _LISTED and (uuids := _parse_listing(lines)):
            self.lacks_driver = False
            self._store(uuids)
            return ""
        outcome = f"{PROGRAM} exited with {code}"
        if lines:
            remarks = (line for line in lines if not _CARD_LINE.fullmatch(line))
            outcome += f" ({next(remarks, 'its list has gaps')[:200]})"
        if code in _NO_DEVICES and lines in ([], ["No devices were found"]):
            return self._none_found(outcome)
        self._failures += 1
        patient = not self._counted_before and self._failures < _TRIES_WITHOUT_DRIVER
        if code in _NO_DRIVER and not (self._uuids or patient or _has_card_on_bus()):
            self.lacks_driver = True
            self._store([])
            return ""
        return cannot_count(outcome)

    def _none_found(self, outcome: str) -> str:
        self.lacks_driver = False
        return cannot_count(f"{outcome}, and it had {len(self._uuids)}") if self._uuids else ""

    def _number_of(self, entry: str) -> int | None:
        if entry.isascii() and entry.isdigit() and len(entry) < 10:
            # Where nothing counts the cards, an admin may still declare them.
            return int(entry) if int(entry) < (len(self._uuids) or MOST_GPUS) else None
        if entry.startswith("GPU-"):
            # CUDA accepts any beginning of a UUID that only one card has.
            found = [number for number, uuid in enumerate(self._uuids) if uuid.startswith(entry)]
            return found[0] if len(found) == 1 else None
        return None

    def _store(self, uuids: list[str]) -> None:
        if len(uuids) < len(self._uuids) and not self.wants_none:
            log.warning("%s lists %d GPUs, and listed %d", PROGRAM, len(uuids), len(self._uuids))
        if uuids != self._uuids or not self._counted_before:
            self._uuids, self._counted_before = uuids, True
            with suppress(OSError):  # A full disk has a check of its own.
                state_directory_setup.write_whole(self._path, msgspec.json.encode(uuids))
        if uuids and self.given != given_gpus.ALL:
            self._follow_choice()

    def _load_choice(self) -> list[str]:
        unusable = (OSError, msgspec.DecodeError, RecursionError)
        with suppress(*unusable), open(self._choice_path, "rb") as file:
            choice = msgspec.json.decode(file.read(), type=_Choice)
            if choice.given == os.fsencode(self.given):
                return choice.uuids
            os.unlink(self._choice_path)
        return []

    def _follow_choice(self) -> None:
        """nvidia-smi numbers the cards anew when one comes or goes, so the UUIDs are kept."""
        numbers = self.numbers_in(self.given)
        if not self._chosen_uuids and all(self._uuids):
            self._chosen_uuids = [self._uuids[number] for number in numbers]
            choice = _Choice(os.fsencode(self.given), self._chosen_uuids)
            with suppress(OSError):
                state_directory_setup.write_whole(self._choice_path, msgspec.json.encode(choice))
        if self.given_numbers != numbers or len(numbers) < len(self._chosen_uuids):
            now = ",".join(map(str, self.given_numbers or ())) or "none"
            text = "its GPUs have changed since it was given %s=%s; of those cards it now offers %s"
            log.warning(text, given_gpus.VARIABLE, self.given, now)
        elif len(numbers) < len(self.given.rstrip(",").split(",")):
            entry = self.given.split(",")[len(numbers)]
            text = "%s is %r, but %r names no further card, so it and the rest are not offered"
            log.warning(text, given_gpus.VARIABLE, self.given, entry)


def cannot_count(why: str) -> str:
    remedy = f"to go without GPUs, restart pbs_mom with an empty {given_gpus.VARIABLE}"
    return f"it cannot count its GPUs: {why}; {remedy}"


def _parse_listing(lines: list[str]) -> list[str]:
    """Each card's UUID. Empty if a card is missing, because CUDA would number the rest anew."""
    if any(line.startswith("Unable to determine") for line in lines):
        return []
    cards = [match for line in lines if (match := _CARD_LINE.fullmatch(line))]
    if [int(card[1]) for card in cards] != list(range(len(cards))):
        return []
    return [card[2] or "" for card in cards[:MOST_GPUS]]


def _has_card_on_bus() -> bool:
    """A card that another driver has, such as nouveau or vfio-pci, is not for CUDA."""
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            driver = os.path.basename(os.path.realpath(device / "driver"))
            is_free = not (device / "driver").exists() or driver == "nvidia"
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS) and is_free:
                return True
    return False

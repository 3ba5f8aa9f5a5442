"""Which GPUs this node may hand out. GPUs have the numbers that nvidia-smi gives them.

`health.health_check` runs nvidia-smi and passes the result to this module.
"""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from torsion.daemon import durable_files, given_gpus
from torsion.model.node_maxima import MAX_GPUS
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)

PROGRAM = "nvidia-smi"
QUERY = ("--query-gpu=index,uuid", "--format=csv,noheader")
PCI_DEVICES = Path("/sys/bus/pci/devices")

# These exit codes are from nvidia-smi's manual. A corrupt infoROM (14) does not spoil the listing.
_LISTING_CODES = (0, 14)
_NO_DEVICE_CODES = (0, 6)
_NO_DRIVER_CODES = (9, 12)
# Some virtual machines do not show their GPUs on the PCI bus, so a driver gets time to load.
_TRIES_WITHOUT_DRIVER = 4
_GPU_LINE = re.compile(r"\s*([0-9]{1,9})\s*(?:,\s*([^\s,]*).*)?")
# The values of CUDA_VISIBLE_DEVICES with which people deliberately ask for no GPU.
_VALUES_FOR_NONE = ("", "-1", "none", "NoDevFiles")
_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"


class _Choice(msgspec.Struct):
    """The GPUs that a value of CUDA_VISIBLE_DEVICES named when it was first given."""

    given: bytes
    uuids: list[str]


class Gpus:
    """The GPUs that this node has, and those among them that pbs_mom was given."""

    def __init__(self, state_dir: StateDirectory) -> None:
        self._found_path = f"{state_dir.mom_priv}/found_gpus.json"
        self._choice_path = f"{state_dir.mom_priv}/chosen_gpus.json"
        self.given = given_gpus.remember(state_dir)  # The value of CUDA_VISIBLE_DEVICES.
        # True while the node presumes that it has no GPUs, because it has no driver.
        self.lacks_driver = False
        self._failed_counts = 0
        # Until the GPUs are counted, the node reports those of its last count, so jobs wait.
        self._uuids: list[str] = []
        self._counted_before = False
        with suppress(OSError, msgspec.DecodeError), open(self._found_path, "rb") as file:
            self._uuids = msgspec.json.decode(file.read(), type=list[str])[:MAX_GPUS]
            self._counted_before = True
        self._chosen_uuids = self._load_choice()

    @property
    def is_given_none(self) -> bool:
        """Whether CUDA_VISIBLE_DEVICES is empty, or has a value that names no GPU, such as -1."""
        return self.given != given_gpus.ALL and not re.match(r"\s*([0-9]|GPU-)", self.given)

    @property
    def given_numbers(self) -> tuple[int, ...] | None:
        """The numbers of the GPUs that the node may hand out, or None if it may hand out all."""
        if self.given == given_gpus.ALL:
            return None
        if not self._chosen_uuids:
            return self.numbers_in(self.given)
        return tuple(self._uuids.index(uuid) for uuid in self._chosen_uuids if uuid in self._uuids)

    @property
    def count(self) -> int:
        """How many GPUs the node has found and may hand out."""
        if not self._uuids:
            return 0
        numbers = self.given_numbers
        return len(self._uuids) if numbers is None else len(numbers)

    def numbers_in(self, value: str) -> tuple[int, ...]:
        """Reads CUDA_VISIBLE_DEVICES as CUDA does, up to the first entry that names no new GPU."""
        numbers: list[int] = []
        for entry in value.split(","):
            number = self._number_of(entry.strip())
            if number is None or number in numbers:
                break
            numbers.append(number)
        return tuple(numbers)

    def record_given_none(self) -> None:
        """Forgets the GPUs that were found earlier, because the node was given none of them."""
        if self._uuids:
            self._store([])
        if self.given.strip() not in _VALUES_FOR_NONE:
            log.warning(
                "%s is %r, which %s, so it offers no GPUs; give it whole GPUs by number or UUID",
                given_gpus.VARIABLE,
                self.given[:200],
                "names a MIG device" if "MIG-" in self.given else "names no GPU",
            )

    def record_no_program(self) -> str:
        """Records that there is no nvidia-smi. Returns why the node is unhealthy, or ""."""
        return self._record_none_found(f"there is no {PROGRAM} on the PATH of pbs_mom")

    def record_listing(self, exit_code: int, lines: list[str]) -> str:
        """Records what nvidia-smi printed. Returns why the node is unhealthy, or ""."""
        lines = [line for line in lines if line.strip()]
        if exit_code in _LISTING_CODES and (uuids := _parse_listing(lines)):
            self.lacks_driver = False
            self._store(uuids)
            return ""
        outcome = _describe_outcome(exit_code, lines)
        if exit_code in _NO_DEVICE_CODES and lines in ([], ["No devices were found"]):
            return self._record_none_found(outcome)
        self._failed_counts += 1
        if exit_code in _NO_DRIVER_CODES and not self._may_have_gpus():
            self.lacks_driver = True
            self._store([])
            return ""
        return cannot_count(outcome)

    def _record_none_found(self, outcome: str) -> str:
        """Finding no GPU makes the node unhealthy only if it had some before."""
        self.lacks_driver = False
        return cannot_count(f"{outcome}, and it had {len(self._uuids)}") if self._uuids else ""

    def _may_have_gpus(self) -> bool:
        """Returns whether there is reason to wait for a driver that is not loaded."""
        driver_may_load = not self._counted_before and self._failed_counts < _TRIES_WITHOUT_DRIVER
        return bool(self._uuids) or driver_may_load or _has_gpu_on_pci_bus()

    def _number_of(self, entry: str) -> int | None:
        """Returns the GPU that one entry of CUDA_VISIBLE_DEVICES names, by number or by UUID."""
        if entry.isascii() and entry.isdigit() and len(entry) < 10:
            # Where nothing has counted the GPUs, an admin may still declare them.
            gpu_count = len(self._uuids) or MAX_GPUS
            return int(entry) if int(entry) < gpu_count else None
        if entry.startswith("GPU-"):
            # CUDA accepts any prefix of a UUID that only one GPU has.
            matches = [number for number, uuid in enumerate(self._uuids) if uuid.startswith(entry)]
            return matches[0] if len(matches) == 1 else None
        return None

    def _store(self, uuids: list[str]) -> None:
        if len(uuids) < len(self._uuids) and not self.is_given_none:
            log.warning("%s lists %d GPUs, and listed %d", PROGRAM, len(uuids), len(self._uuids))
        if uuids != self._uuids or not self._counted_before:
            self._uuids = uuids
            self._counted_before = True
            with suppress(OSError):  # Another health check reports a full disk.
                durable_files.write_whole(self._found_path, msgspec.json.encode(uuids))
        if uuids and self.given != given_gpus.ALL:
            self._store_choice()
            self._warn_of_unoffered_gpus()

    def _load_choice(self) -> list[str]:
        """Returns the stored UUIDs of the given GPUs, unless they belong to an earlier value."""
        unusable = (OSError, msgspec.DecodeError, RecursionError)
        with suppress(*unusable), open(self._choice_path, "rb") as file:
            choice = msgspec.json.decode(file.read(), type=_Choice)
            if choice.given == os.fsencode(self.given):
                return choice.uuids
            os.unlink(self._choice_path)
        return []

    def _store_choice(self) -> None:
        """Stores the given GPUs' UUIDs, once, since numbers change when a GPU comes or goes."""
        if not self._chosen_uuids and all(self._uuids):
            self._chosen_uuids = [self._uuids[number] for number in self.numbers_in(self.given)]
            choice = _Choice(os.fsencode(self.given), self._chosen_uuids)
            with suppress(OSError):
                durable_files.write_whole(self._choice_path, msgspec.json.encode(choice))

    def _warn_of_unoffered_gpus(self) -> None:
        """Warns if the GPUs on offer are not the ones that the given value seems to name."""
        numbers = self.numbers_in(self.given)
        if self.given_numbers != numbers or len(numbers) < len(self._chosen_uuids):
            log.warning(
                "its GPUs have changed since it was given %s=%s; of those GPUs it now offers %s",
                given_gpus.VARIABLE,
                self.given,
                ",".join(map(str, self.given_numbers or ())) or "none",
            )
        elif len(numbers) < len(self.given.rstrip(",").split(",")):
            log.warning(
                "%s is %r, but %r names no further GPU, so it and the rest are not offered",
                given_gpus.VARIABLE,
                self.given,
                self.given.split(",")[len(numbers)],
            )


def cannot_count(why: str) -> str:
    """Returns the reason to report for a node that is unhealthy because it cannot count GPUs."""
    remedy = f"to go without GPUs, restart pbs_mom with an empty {given_gpus.VARIABLE}"
    return f"it cannot count its GPUs: {why}; {remedy}"


def _parse_listing(lines: list[str]) -> list[str]:
    """Returns each GPU's UUID, or nothing if a GPU is missing, as CUDA would renumber the rest."""
    if any(line.startswith("Unable to determine") for line in lines):
        return []
    matches = list(filter(None, map(_GPU_LINE.fullmatch, lines)))
    numbers = [int(match[1]) for match in matches]
    if numbers != list(range(len(matches))):
        return []
    return [match[2] or "" for match in matches[:MAX_GPUS]]


def _describe_outcome(exit_code: int, lines: list[str]) -> str:
    outcome = f"{PROGRAM} exited with {exit_code}"
    if not lines:
        return outcome
    remarks = (line for line in lines if not _GPU_LINE.fullmatch(line))
    remark = next(remarks, "its list has gaps")
    return f"{outcome} ({remark[:200]})"


def _has_gpu_on_pci_bus() -> bool:
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor = (device / "vendor").read_text().strip()
            pci_class = (device / "class").read_text().strip()
            is_nvidia_gpu = vendor == _NVIDIA_PCI_VENDOR and pci_class.startswith(
                _DISPLAY_PCI_CLASS
            )
            # CUDA cannot use a GPU that another driver has, such as nouveau or vfio-pci.
            driver = device / "driver"
            driver_name = os.path.basename(os.path.realpath(driver))
            is_available = not driver.exists() or driver_name == "nvidia"
            if is_nvidia_gpu and is_available:
                return True
    return False

"""Merging normalized lists of resources: a job's own with defaults, or with later changes."""

from collections.abc import Collection

from torsion.model.job import JobSpec
from torsion.pbs import moab_extensions, resource_layout, resources
from torsion.pbs.resources import SIZING

_MEMORY = {"mem", "pmem"}
_GPUS = {"gpus", "ngpus"}


def with_defaults(
    asked: dict[str, str], *defaults: dict[str, str], declared: Collection[str] = ()
) -> dict[str, str]:
    """Fills in each resource that is missing, from the first of the defaults that has it."""
    listed = dict(asked)
    sizes = SIZING if "tpn" in declared else (*SIZING, "tpn")
    for layer in filter(None, defaults):
        ignored = set(sizes) if listed.keys() & sizes else _outranked_sizes(layer)
        # A default mem must not add to what a job asked for by slot, nor the reverse.
        if names_chunk_memory(listed) or listed.keys() & _MEMORY:
            ignored |= _MEMORY
        if "gpus=" in _chunk_text(listed) or listed.keys() & _GPUS:
            ignored |= _GPUS
        for name, text in layer.items():
            if name not in ignored:
                listed.setdefault(name, text)
    return listed


def kept_beside(spec: JobSpec, given: dict[str, str], *, new_extensions: bool) -> dict[str, str]:
    """Returns those of a job's resources that stay when it is given new ones."""
    dropped: set[str] = set()
    if given.keys() & SIZING:
        # The ways of giving a size exclude each other, so a new one replaces them all.
        dropped.update(SIZING)
        if "tpn" in spec.defaulted:
            dropped.add("tpn")
    if given.keys() & _MEMORY:
        dropped |= _MEMORY.intersection(spec.defaulted)
    if new_extensions:
        dropped.update(moab_extensions.extension_resources(spec.extensions))
    return {name: text for name, text in spec.resources.items() if name not in dropped}


def names_chunk_memory(listed: dict[str, str]) -> bool:
    return "mem=" in _chunk_text(listed)


def _chunk_text(listed: dict[str, str]) -> str:
    return listed.get("select", "") + listed.get("nodes", "")


def _outranked_sizes(defaults: dict[str, str]) -> set[str]:
    """Returns all but the largest of the default sizes.

    Sites often set several of them, and do not mean them to add up.
    """
    given = [name for name in SIZING if name in defaults]
    if len(given) < 2:
        return set()
    slots = {
        name: resource_layout.requested_slots(resources.parse({name: defaults[name]}))
        for name in given
    }
    largest = max(given, key=slots.__getitem__)
    kept = {largest}
    if largest == "ncpus" and slots.get("nodes") == 1:
        kept.add("nodes")  # It may name a property.
    return set(given) - kept

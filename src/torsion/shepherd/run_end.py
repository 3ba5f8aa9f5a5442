"""Helpers for the record of how a run ended."""

from torsion.shepherd.records import Ending, RunEnd

STOPPED_BEFORE_BEGINNING = RunEnd(Ending.NEVER_BEGAN, "it was stopped before it began")


def with_notes(end: RunEnd, *notes: str) -> RunEnd:
    """Returns the end with more notes after its own. Empty notes are left out."""
    if not any(notes):
        return end
    return end._replace(note="; ".join(filter(None, (end.note, *notes))))


def with_output_of(end: RunEnd, other: RunEnd) -> RunEnd:
    """Returns the end with what another record says about the run's output."""
    return end._replace(
        output=other.output,
        output_note=other.output_note,
        output_loss=other.output_loss,
        output_suffixes=other.output_suffixes,
    )

"""Reading the history for one page."""

from collections.abc import Iterator

from torsion.store.interface import Store, Told

# An entry comes with its run, which is large if the job ran on thousands of nodes.
_BATCH_ENTRIES = 32


def entries_after(
    store: Store, after: int, number: int | None = None, element: int | None = None
) -> Iterator[Told]:
    """Of one job or element, or else of all. They are read as they are taken, a few at a time."""
    while True:
        if number is None:
            batch = store.history(after, _BATCH_ENTRIES)
        else:
            batch = store.history_of(number, element, after, _BATCH_ENTRIES)
        yield from batch
        if len(batch) < _BATCH_ENTRIES:
            return
        after = batch[-1][0]

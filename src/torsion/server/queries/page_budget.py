"""The limits that keep each page of a listing short."""

from time import monotonic

# A job's record may be large, so a page reads a few jobs at first, and more as it goes on.
FIRST_READ_JOBS = 4
MAX_READ_JOBS = 32
# An SQL query that may match nothing scans at most this many job numbers.
NUMBERS_PER_SCAN = 1000

_PAGE_CHARACTERS = 512 * 1024
_PAGE_S = 0.02


class PageBudget:
    """Tells when a page is full, by its number of steps, its size or the time that it has taken.

    All three are needed, because one row can cost a thousand times as much as another. The first
    step is not timed. It may do work that later steps share, and if the page ended there, the next
    page would have to do that work again.
    """

    def __init__(self, max_steps: int) -> None:
        self.steps_left = max_steps
        self._characters_left = _PAGE_CHARACTERS
        self._ends_at: float | None = None
        self.is_spent = False

    def spend(self, characters: int = 0) -> None:
        """Counts one step, which has added this many characters to the page."""
        self.steps_left -= 1
        self._characters_left -= characters
        if self._ends_at is None:
            self._ends_at = monotonic() + _PAGE_S
        if self.steps_left <= 0 or self._characters_left < 0 or monotonic() >= self._ends_at:
            self.is_spent = True

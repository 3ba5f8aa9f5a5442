"""When a page of a listing is full."""

from time import monotonic

_PAGE_CHARACTERS = 512 * 1024
_PAGE_S = 0.02


class PageBudget:
    """A page ends by its steps, its size or its time, because rows differ a thousandfold in cost.

    The first step is not timed. It may pay for work that later steps share, and a page that ended
    there would leave the next page to pay again.
    """

    def __init__(self, most_steps: int) -> None:
        self.steps_left = most_steps
        self._characters_left = _PAGE_CHARACTERS
        self._ends_at: float | None = None
        self.is_spent = False

    def spend(self, characters: int = 0) -> None:
        """Counts one step, which has added so many characters to the page."""
        self.steps_left -= 1
        self._characters_left -= characters
        if self._ends_at is None:
            self._ends_at = monotonic() + _PAGE_S
        if self.steps_left <= 0 or self._characters_left < 0 or monotonic() >= self._ends_at:
            self.is_spent = True

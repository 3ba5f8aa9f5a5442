"""Numbered hosts that are written as one word, such as `c[01-40]` or `n[1-3,7]-ib`."""

import re

_SPAN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_RANGED = re.compile(rf"([^\[\]]*)\[({_SPAN}(?:,{_SPAN})*)\]([^\[\]]*)")


def expand(word: str, most: int) -> list[str]:
    """A word without a range stands for itself. Raises ValueError."""
    if not (match := _RANGED.fullmatch(word)):
        return [word]
    stem, spans, tail = match.groups()
    names: list[str] = []
    for span in spans.split(","):
        first, _, last = span.partition("-")
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= most - len(names):
            raise ValueError(f"a range goes upwards, over at most {most} nodes")
        names += (f"{stem}{number:0{len(first)}}{tail}" for number in numbers)
    return names

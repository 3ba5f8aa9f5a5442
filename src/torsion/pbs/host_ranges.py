"""Numbered hosts that are written as one word, such as `c[01-40]` or `n[1-3,7]-ib`."""

import re

_SPAN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_WORD_WITH_RANGE = re.compile(rf"([^\[\]]*)\[({_SPAN}(?:,{_SPAN})*)\]([^\[\]]*)")


def expand(word: str, max_hosts: int) -> list[str]:
    """Returns the hosts' names. A word without a range stands for itself. Raises ValueError."""
    match = _WORD_WITH_RANGE.fullmatch(word)
    if not match:
        return [word]
    prefix, spans, suffix = match.groups()
    names: list[str] = []
    for span in spans.split(","):
        first, _, last = span.partition("-")
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= max_hosts - len(names):
            raise ValueError(f"a range goes upwards, over at most {max_hosts} nodes")
        names += (f"{prefix}{number:0{len(first)}}{suffix}" for number in numbers)
    return names

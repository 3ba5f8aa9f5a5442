"""Passing templates down to a shepherd or a deputy, once for each array that it takes turns at."""

from typing import Any

from torsion.protocol.peer_cache import ReceivedValues, SentValues
from torsion.shepherd import messages
from torsion.shepherd.messages import LaunchSpec

_MOST_TEMPLATES, _MOST_BYTES = 16, 16 << 20


class LaunchSpecSender:
    def __init__(self, *, with_scripts: bool) -> None:
        self._with_scripts = with_scripts
        self._current: LaunchSpec | None = None
        # By its identity, its user and whether it is an array's.
        self._sent = SentValues[tuple[int, str, bool]](_MOST_TEMPLATES, _MOST_BYTES)

    def message_for(self, template: LaunchSpec) -> tuple[object, ...] | None:
        """What makes it the receiver's current template. None if it is that already."""
        if template is self._current:
            return None
        self._current, key = template, (id(template), template.user, template.is_array)
        if (number := self._sent.find(key, template)) is not None:
            return messages.TEMPLATE, number, None, ()

        def is_needed(old: tuple[int, str, bool]) -> bool:
            """A deputy is a copy of its shepherd, so that must hold no other user's variables."""
            _, user, is_array = old
            return is_array and user == template.user

        sent = template if self._with_scripts else template._replace(script=b"")
        size_bytes = len(sent.script) + sum(map(len, sent.variables.values()))
        number, dropped = self._sent.add(key, template, size_bytes, is_needed)
        return messages.TEMPLATE, number, tuple(sent), dropped


class LaunchSpecReceiver:
    def __init__(self) -> None:
        self._templates = ReceivedValues[LaunchSpec]()

    def take(self, number: int, fields: list[Any] | None, dropped: list[int]) -> LaunchSpec:
        template = None if fields is None else messages.read_template(fields)
        return self._templates.take(number, template, dropped)

"""Sending launch specs to a shepherd or an executor, which keeps those that it may need again.

When the elements of several arrays take turns on a slot, each array's spec is sent only once.
"""

from torsion.protocol.peer_cache import ReceivedValues, SentValues
from torsion.shepherd.messages import LaunchSpecUpdate
from torsion.shepherd.run_order import LaunchSpec

_MAX_SPECS = 16
_MAX_BYTES = 16 << 20


class LaunchSpecSender:
    """The sender's record of which launch specs one receiver holds."""

    def __init__(self, *, with_scripts: bool) -> None:
        self._with_scripts = with_scripts
        self._current: LaunchSpec | None = None
        # A key is the spec's identity, its user, and whether it belongs to an array.
        self._sent = SentValues[tuple[int, str, bool]](_MAX_SPECS, _MAX_BYTES)

    def message_for(self, spec: LaunchSpec) -> LaunchSpecUpdate | None:
        """Returns the message that makes `spec` current, or None if it is current already."""
        if spec is self._current:
            return None
        self._current = spec
        key = (id(spec), spec.user, spec.is_array)
        if (number := self._sent.find(key, spec)) is not None:
            return LaunchSpecUpdate(number, None, [])

        def is_needed(old_key: tuple[int, str, bool]) -> bool:
            # An executor is a fork of its shepherd, so a shepherd must not keep the variables of
            # another user.
            _, user, is_array = old_key
            return is_array and user == spec.user

        sent = spec if self._with_scripts else spec._replace(script=b"")
        size_bytes = len(sent.script) + sum(map(len, sent.variables.values()))
        number, dropped = self._sent.add(key, spec, size_bytes, is_needed)
        return LaunchSpecUpdate(number, sent, dropped)


class LaunchSpecReceiver:
    """The launch specs that a shepherd or an executor holds."""

    def __init__(self) -> None:
        self._specs = ReceivedValues[LaunchSpec]()

    def take(self, update: LaunchSpecUpdate) -> LaunchSpec:
        """Applies the update, and returns the spec that is now current."""
        return self._specs.take(update.number, update.spec, update.dropped)

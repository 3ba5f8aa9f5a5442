"""Generates messages for the server that have the right types, but random values."""

import math

from msgspec import inspect

from tests.fuzz import samples
from tests.fuzz.mutation import NUMBERS, garbled_text
from torsion.rules.admin import qmgr_attributes

_NAMES = ["n1", "n2", "batch", "long", "head", "root", "a.0", "n[12]", "*", ""]
_VALUES = [*_NAMES, *samples.COUNTS, *samples.TIMES, *samples.SIZES, "true", "false", "route"]
# The ordinary numbers are repeated, to make them more likely.
_FLOATS = (0.0, 1.5, 1.8e9) * 3 + (-1.0, 1e11, 1e18, 1e308, math.inf, -math.inf, math.nan)
_INTEGERS = NUMBERS + (0, 1, 2) * 4 + (2**64 - 1,)
_BY_FIELD = {
    **dict.fromkeys(("job", "jobs", "target"), samples.JOB_IDS),
    **dict.fromkeys(("array", "elements", "slot_limit"), samples.ARRAYS),
    **dict.fromkeys(("kinds", "holds"), ("u", "so", "d", "n")),
    **dict.fromkeys(("work_dir", "output_path", "error_path"), ("/nowhere/a", "/nowhere/")),
    **dict.fromkeys(("mail_points", "keep"), ("e", "n")),
    "depend": samples.DEPENDS,
    "checkpoint": samples.CHECKPOINTS,
    "extensions": samples.EXTENSIONS,
    "signal": samples.SIGNALS,
    "text": [*samples.POLICY_LINES, *samples.POLICIES, "default", "easy", "FSDEPTH"],
    "states": ["QR", "C"],
    "destination": ["", "batch", "batch", "long"],
}
# sendmail_path is left out, because it names a program that the server would run.
_SETTINGS = sorted(
    {name for kind in qmgr_attributes._PARSERS.values() for name in kind} - {"sendmail_path"}
)


class MessageGenerator:
    """Makes random plain values of the form that msgspec would encode for a type."""

    def __init__(self, random):
        self.random = random
        self.runs = [["none", 0, 0]]  # The run ids to choose from.

    def make(self, kind, field=""):
        random = self.random
        match kind:
            case _ if field == "run":
                return random.choice(self.runs)
            case _ if field == "resources":
                names = random.sample(sorted(samples.RESOURCES), random.randint(0, 2))
                return {name: self._text(samples.RESOURCES[name]) for name in names}
            case _ if field == "assignments":
                return [self._assignment()]
            case inspect.UnionType():
                return self.make(random.choice(kind.types), field)
            case inspect.StructType():
                return self._struct(kind)
            case inspect.NamedTupleType():
                return [self.make(member.type, member.name) for member in kind.fields]
            case inspect.TupleType():
                return [self.make(item_type, field) for item_type in kind.item_types]
            case inspect.ListType() | inspect.VarTupleType() | inspect.FrozenSetType():
                count = kind.min_length or random.choice((0, 1, 1, 1, 3))
                return [self.make(kind.item_type, field) for _ in range(count)]
            case inspect.DictType():
                return {self.make(kind.key_type): self.make(kind.value_type)}
            case inspect.LiteralType():
                return random.choice(kind.values)
            case inspect.EnumType():
                return random.choice(list(kind.cls)).value
            case inspect.StrType():
                return self._text(_BY_FIELD.get(field, _NAMES))
            case inspect.BytesType() if kind.min_length:
                return random.randbytes(kind.min_length)
            case inspect.BytesType():
                text = self._text(_BY_FIELD.get(field, _NAMES))
                return text.encode() + random.choice((b"", b"\xff"))
            case inspect.IntType():
                number = random.choice(_INTEGERS)
                lowest = number if kind.ge is None else kind.ge
                highest = kind.le or number
                return min(max(number, lowest), highest)
            case inspect.FloatType():
                edges = (kind.ge, kind.le) if kind.le else _FLOATS
                return random.choice(random.choice((_FLOATS, edges, (0.0, 1.5), (1.8e9,))))
            case inspect.BoolType():
                return random.random() < 0.3
            case inspect.NoneType():
                return None
        raise AssertionError(f"cannot make {kind}")

    def _struct(self, kind):
        if kind.array_like:
            tag = [kind.tag] if kind.tag else []
            return tag + [self.make(member.type, member.name) for member in kind.fields]
        share = min(0.5, 3 / (len(kind.fields) + 1))
        chosen = (
            member for member in kind.fields if member.required or self.random.random() < share
        )
        tag = {kind.tag_field: kind.tag} if kind.tag else {}
        return tag | {member.name: self.make(member.type, member.name) for member in chosen}

    def _text(self, texts):
        garble = self.random.random() < 0.3
        return garbled_text(self.random, texts) if garble else self.random.choice(texts)

    def _assignment(self):
        name, texts = self.random.choice(_SETTINGS), _VALUES
        if name.startswith("resources_"):
            resource = self.random.choice(sorted(samples.RESOURCES))
            name, texts = f"{name.rstrip('.')}.{resource}", samples.RESOURCES[resource]
        return name, self.random.choice(("=", "=", "=", "+=", "-=")), self._text(texts)

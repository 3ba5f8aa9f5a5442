"""Input that is nearly right, which gets further into a parser than noise does.

TORSION_FUZZ multiplies the number of cases, and TORSION_FUZZ_SEED picks other cases.
"""

import os
import re
from random import Random

SCALE = float(os.environ.get("TORSION_FUZZ", 1))
NUMBERS = (0, 1, 2, 3, 7, -1, 255, 1000, 2**31 - 1, 2**31, 2**53, 2**62, 2**63 - 1, -(2**63))
_PIECES = (
    *"\0\t\n\r \"'#$%&()*+,-./:;<=>?@[\\]^_`{|}~",
    *map(str, NUMBERS),
    "9" * 25,
    "9" * 400,
    "9" * 5000,
    "1e999",
    "nan",
    "inf",
    "0x10",
    "1_0",
    "0.0000001",
    "\\\n",
    "\u00b2",
    "\u0663",
    "\u2013",
    "\u00a0",
    "\u0130",
    "\u212a",
    "\u2028",
    "\ufeff",
    "\U0001f600",
)
_TOKEN = re.compile(r"[A-Za-z_]+|[0-9]+|.", re.DOTALL)


def random_for(name):
    return Random(f"{name} {os.environ.get('TORSION_FUZZ_SEED', 0)}")


def garbled_text(random, samples):
    """Returns one of the samples, with a few spans dropped, replaced or repeated."""
    tokens = _TOKEN.findall(random.choice(samples))
    for _ in range(random.choice((1, 1, 1, 2, 3, 6))):
        start = random.randint(0, len(tokens))
        end = start + random.choice((0, 1, 1, 1, 2, len(tokens)))
        others = _TOKEN.findall(random.choice(samples))
        tokens[start:end] = random.choice(
            (
                [],
                [random.choice(_PIECES)],
                [random.choice(_PIECES)],
                others[(at := random.randint(0, len(others))) : at + random.randint(1, 4)],
                tokens[start:end] * random.choice((2, 50)),
            )
        )
    return "".join(tokens)


def garbled_bytes(random, sample):
    data = bytearray(sample)
    for _ in range(random.choice((1, 1, 2, 5))):
        start = random.randint(0, len(data))
        end = start + random.choice((0, 1, 1, 1, 4, len(data)))
        data[start:end] = random.choice(
            (b"", random.randbytes(1), random.randbytes(4), b"\xff" * 4, b"\x91" * 2000)
        )
    return bytes(data)


def oversized_versions(sample, characters):
    """Yields versions of the text, with each of its parts in turn repeated to that length."""
    tokens = _TOKEN.findall(sample)
    parts = {}
    for start in range(len(tokens)):
        for end in range(start + 1, min(len(tokens), start + 2) + 1):
            parts.setdefault("".join(tokens[start:end]), start)
    for part, start in parts.items():
        yield "".join([*tokens[:start], part * (characters // len(part)), "\x01", *tokens[start:]])

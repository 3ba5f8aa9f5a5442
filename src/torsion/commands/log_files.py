"""Logs of past jobs, plain or gzipped."""

import gzip
import io
import os
from collections.abc import Iterator

_GZIP_MAGIC = b"\x1f\x8b"


def days_in(folder: str) -> list[str]:
    days = sorted(it for it in os.listdir(folder) if it.removesuffix(".gz").isdigit())
    if not days:
        raise ValueError("it has no accounting files, which are named YYYYMMDD")
    return [f"{folder}/{day}" for day in days]


def lines_of(path: str) -> Iterator[str]:
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        with io.TextIOWrapper(stream, "utf-8-sig", "replace") as text:
            yield from text

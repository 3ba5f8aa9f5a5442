"""Small helpers for text, above all for making users' text safe in line-based reports."""

_CONTROL_CODES = (*range(32), *range(127, 160))
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES}
_ESCAPES.update({9: "\\t", 10: "\\n", 13: "\\r", 0x2028: "\\u2028", 0x2029: "\\u2029"})
_MAX_DIGITS = 15


def one_line(text: str | bytes) -> str:
    """Returns the text with escapes for control characters, and for bytes that are not UTF-8."""
    if isinstance(text, str):
        if text.isprintable():
            return text
        text = text.encode("utf-8", "surrogateescape")
    decoded = text.decode("utf-8", "backslashreplace")
    return decoded if decoded.isprintable() else decoded.translate(_ESCAPES)


def is_number(text: str) -> bool:
    """Whether this is a plain whole number that is small enough to store."""
    return text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS


def counted(count: int, noun: str) -> str:
    """Returns a phrase such as `1 job` or `2 jobs`."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def listed(names: list[str], max_shown: int = 3) -> str:
    """Returns a phrase such as `a, b, c and 2 more`."""
    more = f" and {len(names) - max_shown} more" if len(names) > max_shown else ""
    return ", ".join(names[:max_shown]) + more


def describe_row(row: dict[str, str], max_length: int = 200) -> str:
    """Returns a sweep's row as one line, such as `sample=a17 rate=0.1`."""
    text = one_line(" ".join(f"{name}={value}" if name else value for name, value in row.items()))
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def describe_error(error: OSError) -> str:
    """Returns the error's cause, after the name of its file if it has one."""
    cause = error.strerror or str(error) or "timed out"
    has_file = isinstance(error.filename, (str, bytes))
    return f"{one_line(error.filename)}: {cause}" if has_file else cause

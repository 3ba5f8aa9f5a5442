"""Users' text, made safe for reports that programs read line by line."""

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
_ESCAPES.update({9: "\\t", 10: "\\n", 13: "\\r", 0x2028: "\\u2028", 0x2029: "\\u2029"})


def one_line(text: str | bytes) -> str:
    """Spells out control characters, and bytes that are not UTF-8."""
    if isinstance(text, str):
        if text.isprintable():
            return text
        text = text.encode("utf-8", "surrogateescape")
    decoded = text.decode("utf-8", "backslashreplace")
    return decoded if decoded.isprintable() else decoded.translate(_ESCAPES)


def is_number(text: str) -> bool:
    """Whether this is a plain whole number, small enough to store."""
    return text.isascii() and text.isdigit() and len(text) <= 15


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def listed(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def describe_error(error: OSError) -> str:
    cause = error.strerror or str(error) or "timed out"
    named = isinstance(error.filename, (str, bytes))
    return f"{one_line(error.filename)}: {cause}" if named else cause

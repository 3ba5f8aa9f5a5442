"""Command options, read as getopt reads them. argparse would double a command's start-up."""

from torsion.pbs.errors import UsageError

# Each letter's (name of its value, or "" if it takes none; help text).
Options = dict[str, tuple[str, str]]


def parse_options(
    words: list[str],
    options: Options,
    unsupported: dict[str, str] | str = "",
    options_first: bool = False,
) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the (letter, value) pairs and the operands. They may be mixed, unless told.

    `unsupported` holds the letters that TORQUE has and Torsion lacks.
    """
    found: list[tuple[str, str]] = []
    operands: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            operands.extend(remaining)
        elif word.startswith("--"):
            raise UsageError(f"unrecognized option '{word}'")
        elif word == "-" or not word.startswith("-"):
            operands += [word, *remaining] if options_first else [word]
        else:
            for position, letter in enumerate(word[1:], 2):
                if letter in unsupported:
                    why = unsupported[letter] if isinstance(unsupported, dict) else ""
                    raise UsageError(f"option -{letter} is not supported", why)
                if letter not in options:
                    raise UsageError(f"invalid option -- '{letter}'")
                if not options[letter][0]:
                    found.append((letter, ""))
                    continue
                value = word[position:] or next(remaining, None)
                if value is None:
                    raise UsageError(f"option requires an argument -- '{letter}'")
                found.append((letter, value))
                break
    return found, operands


def split_list(text: str, separator: str = ",", *, keep_quotes: bool = False) -> list[str]:
    """Splits at separators that are neither quoted nor escaped.

    A quote counts only at the start of an item or of its value, so `A=it's` needs no care.
    """
    items = [""]
    position = 0
    while position < len(text):
        character = text[position]
        opens = character in "'\"" and items[-1].rstrip()[-1:] in ("", "=")
        closing = text.find(character, position + 1) if opens else -1
        if closing > 0:
            quoted = text[position : closing + 1]
            items[-1] += quoted if keep_quotes else quoted[1:-1]
            position = closing
        elif text.startswith("\\" + separator, position):
            items[-1] += separator
            position += 1
        elif character == separator:
            items.append("")
        else:
            items[-1] += character
        position += 1
    return items

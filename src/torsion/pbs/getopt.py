"""Reading a command's options as getopt does, because argparse would double its start-up time."""

from torsion.pbs.errors import UsageError

# For each letter: the placeholder for its value, which is empty for a switch, and its help text.
Options = dict[str, tuple[str, str]]


def parse_options(
    words: list[str],
    options: Options,
    unsupported: dict[str, str] | str = "",
    options_first: bool = False,
) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns each option's letter and value, and the operands.

    Options and operands may be mixed, unless `options_first` is set. `unsupported` holds the
    letters that TORQUE has and Torsion lacks, perhaps each with the reason.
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
            operands.append(word)
            if options_first:
                operands.extend(remaining)
        else:
            for rest_start, letter in enumerate(word[1:], 2):
                _check_letter(letter, options, unsupported)
                placeholder, _ = options[letter]
                if not placeholder:
                    found.append((letter, ""))
                    continue
                value = word[rest_start:] or next(remaining, None)
                if value is None:
                    raise UsageError(f"option requires an argument -- '{letter}'")
                found.append((letter, value))
                break
    return found, operands


def split_list(text: str, separator: str = ",", *, keep_quotes: bool = False) -> list[str]:
    """Splits at the separators that are neither quoted nor escaped.

    A quote counts only at the start of an item or of its value, so `A=it's` needs no escaping.
    """
    items = [""]
    position = 0
    while position < len(text):
        character = text[position]
        opens_quote = character in "'\"" and items[-1].rstrip()[-1:] in ("", "=")
        closing = text.find(character, position + 1) if opens_quote else -1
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


def _check_letter(letter: str, options: Options, unsupported: dict[str, str] | str) -> None:
    if letter in unsupported:
        reason = unsupported[letter] if isinstance(unsupported, dict) else ""
        raise UsageError(f"option -{letter} is not supported", reason)
    if letter not in options:
        raise UsageError(f"invalid option -- '{letter}'")

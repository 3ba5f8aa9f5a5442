"""The `#PBS` lines at the top of a job script."""

from torsion.pbs.errors import PbsError
from torsion.pbs.text_encoding import is_utf16, to_utf8

_NO_BREAK_SPACE = "\u00a0".encode()
# The surrogates are the bytes that Windows-1252 has for the same dashes and quotes.
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212\udc96\udc97"
_LIST_OPTIONS = ("-l", "-v", "-W")
_INDEX_MARKS = "-,:%" + DASHES
_SIZE_UNITS = {prefix + suffix for prefix in "kmgt" for suffix in ("", "b", "ib")}
_TIME_UNITS = {"d", "day", "h", "hr", "hour", "m", "min", "minute"}
_OPENERS = "'\"\u2018\u201c\u201d\u201e\udc91\udc93"
_CLOSERS = "'\"\u2019\u201d\u201d\u201c\udc92\udc94"
CLOSING_QUOTES = dict(zip(_OPENERS, _CLOSERS, strict=True))


def clean_script(script: bytes, warnings: list[str]) -> bytes:
    """Undoes what editors on other systems do to a file. Anything else is left byte for byte."""
    was_utf16 = is_utf16(script)
    try:
        script = to_utf8(script, strict=True)
    except UnicodeError:
        raise PbsError(1, "the script looks like UTF-16 but is damaged") from None
    if was_utf16:
        warnings.append("converted the script from UTF-16 to UTF-8")
    first_line = script.partition(b"\n")[0]
    if b"\0" in first_line:
        raise PbsError(1, "file must be an ascii script", "this is a binary file")
    if b"\r" in script and b"\n" not in script:
        script = script.replace(b"\r", b"\n")
        warnings.append("converted the script's old Macintosh line ends")
    # Only in a script that is mostly DOS text: a Unix one may hold such bytes as data.
    elif first_line.endswith(b"\r") or script.count(b"\r\n") * 2 > script.count(b"\n"):
        script = script.replace(b"\r\n", b"\n")
        warnings.append("converted the script's DOS/Windows line ends")
    return script


def find_directives(
    script: bytes, prefixes: tuple[str, ...], warnings: list[str]
) -> list[tuple[int, list[str]]]:
    """Each directive's line number and words. They end at the script's first command."""
    markers = [prefix.encode("utf-8", "surrogateescape") for prefix in prefixes if prefix]
    if not (markers := [marker for marker in markers if marker in script]):
        return []
    found = []
    commands_began = False
    lines = enumerate(script.split(b"\n"), 1)
    for number, raw in lines:
        line = raw.replace(_NO_BREAK_SPACE, b" ").strip()
        marker = next((marker for marker in markers if line.startswith(marker)), None)
        if marker is None:
            commands_began = commands_began or (line[:1] not in (b"", b"#") and line != b":")
            continue
        line = line[len(marker) :]
        if line[:1].isalnum() or line.startswith(b"_"):
            continue  # A comment such as `#PBS_O_WORKDIR is ...`.
        if commands_began:
            warnings.append(f"line {number}: directives after the first command are ignored")
            break
        while line.endswith(b"\\") and not _ends_in_a_comment(line):
            line = line[:-1] + next(lines, (0, b""))[1].rstrip().removeprefix(marker)
        if b"\0" in line:
            raise PbsError(1, "a directive holds a NUL byte", f"line {number} of the script")
        try:
            words = split_words(line.decode("utf-8", "surrogateescape"))
            words = _rejoin([_plain_dash(word, number, warnings) for word in words])
        except ValueError as error:
            raise PbsError(1, str(error), f"line {number} of the script") from None
        found.append((number, words))
    return found


def split_words(text: str, *, directive: bool = True) -> list[str]:
    """Splits as a shell would, and expands nothing.

    A directive ends at a comment, and keeps the quotes around a `name=value`'s value that holds a
    comma, for the list's own parser.
    """
    words: list[str] = []
    word: str | None = None
    position = 0
    while position < len(text):
        character = text[position]
        if character.isspace():
            if word is not None:
                words.append(word)
            word = None
        elif directive and character == "#" and word is None:
            break
        elif character in CLOSING_QUOTES:
            closing = text.find(CLOSING_QUOTES[character], position + 1)
            if closing < 0:
                raise ValueError(f"unmatched {character}")
            quoted = text[position + 1 : closing]
            if directive and word and word.endswith("=") and "," in quoted:
                quoted = f"'{quoted}'" if '"' in quoted else f'"{quoted}"'
            word = (word or "") + quoted
            position = closing
        elif character == "\\" and text[position + 1 : position + 2] in (" ", "'", '"', "#", "\\"):
            position += 1
            word = (word or "") + text[position]
        else:
            word = (word or "") + character
        position += 1
    return words if word is None else [*words, word]


def _ends_in_a_comment(line: bytes) -> bool:
    text = line.decode("utf-8", "surrogateescape")
    try:
        return split_words(text) == split_words(f"{text}\n more")
    except ValueError:
        return False  # The quote may close on the next line.


def _plain_dash(word: str, line: int, warnings: list[str]) -> str:
    if word and word[0] in DASHES:
        warnings.append(f"line {line}: read the dash before '{word[1:]}' as a hyphen")
        return "-" + word[1:]
    return word


def _rejoin(words: list[str]) -> list[str]:
    """Mends values that were typed with spaces, as in `-l walltime = 10, mem=1gb`.

    Raises ValueError for a word that seems to belong to a value, but not in one plain way.
    """
    joined: list[str] = []
    flag = ""
    for word in words:
        is_range_end = flag in ("-t", "-J") and not word[1:2].isalpha()
        if word.startswith("-") and not is_range_end:
            flag = word[:2]
        elif flag and joined[-1] != flag and (more := _continuation(flag, joined[-1], word)):
            joined[-1] += more
            continue
        elif joined and joined[-1] != flag:
            flag = ""  # A stray word ends the value.
        joined.append(word)
    return joined


def _continuation(flag: str, value: str, word: str) -> str:
    """What the word adds to that option's value. Empty if it is no part of it."""
    if flag == "-F":
        return " '" + word.replace("'", "'\"'\"'") + "'"
    if flag == "-M" and "@" in word:
        return f",{word}"
    if flag == "-m" and not word.strip("abe,"):
        return word
    if flag in ("-t", "-J") and not word.strip(f"0123456789{_INDEX_MARKS}"):
        if not (value.endswith(tuple(_INDEX_MARKS)) or word.startswith(tuple(_INDEX_MARKS))):
            raise ValueError(f"in {flag}, a comma or a hyphen is missing before {word[:80]!r}")
        return word
    if flag not in _LIST_OPTIONS:
        return ""
    if value.endswith((",", ":", "=")) or word.startswith((",", ":", "=")):
        return word
    if flag == "-l" and value.rpartition("=")[2].replace(".", "").isdigit():
        name, unit = value.rpartition("=")[0], word.lower().partition(",")[0]
        if name.endswith(("mem", "file")) and unit in _SIZE_UNITS:
            return word
        if name.endswith(("walltime", "cput")) and unit.removesuffix("s") in _TIME_UNITS:
            raise ValueError(f"in -l, write the time as HH:MM:SS, without {word[:80]!r}")
    if "=" in word:
        return f",{word}"
    if (flag == "-v" and word[:1] not in "(;") or (flag == "-W" and word[:1].isdigit()):
        advice = "put a value that has spaces in quotes, and start a comment with #"
        raise ValueError(f"in {flag}, {word[:80]!r} stands by itself; {advice}")
    return ""

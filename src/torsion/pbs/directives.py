"""Reading the `#PBS` lines at the top of a job script, as people really type them."""

from torsion.pbs.errors import PbsError
from torsion.pbs.text_encoding import is_utf16, to_utf8

_NO_BREAK_SPACE = "\u00a0".encode()
# The surrogates stand for the bytes that Windows-1252 has for the same dashes and quotes.
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212\udc96\udc97"
_OPENERS = "'\"\u2018\u201c\u201d\u201e\udc91\udc93"
_CLOSERS = "'\"\u2019\u201d\u201d\u201c\udc92\udc94"
CLOSING_QUOTES = dict(zip(_OPENERS, _CLOSERS, strict=True))
_ESCAPABLE = (" ", "'", '"', "#", "\\")
_ARRAY_FLAGS = ("-t", "-J")
_LIST_FLAGS = ("-l", "-v", "-W")
_LIST_SEPARATORS = (",", ":", "=")
_INDEX_SEPARATORS = "-,:%" + DASHES
_SIZE_UNITS = {prefix + suffix for prefix in "kmgt" for suffix in ("", "b", "ib")}
_TIME_UNITS = {"d", "day", "h", "hr", "hour", "m", "min", "minute"}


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
    elif first_line.endswith(b"\r") or script.count(b"\r\n") * 2 > script.count(b"\n"):
        # A Unix script that has only a few of these may hold them as data.
        script = script.replace(b"\r\n", b"\n")
        warnings.append("converted the script's DOS/Windows line ends")
    return script


def find_directives(
    script: bytes, prefixes: tuple[str, ...], warnings: list[str]
) -> list[tuple[int, list[str]]]:
    """Returns each directive's line number and words, up to the script's first command."""
    markers = [prefix.encode("utf-8", "surrogateescape") for prefix in prefixes if prefix]
    markers = [marker for marker in markers if marker in script]
    if not markers:
        return []
    directives = []
    commands_began = False
    lines = enumerate(script.split(b"\n"), 1)
    for number, raw_line in lines:
        line = raw_line.replace(_NO_BREAK_SPACE, b" ").strip()
        marker = next((marker for marker in markers if line.startswith(marker)), None)
        if marker is None:
            if line and not line.startswith(b"#") and line != b":":
                commands_began = True
            continue
        line = line[len(marker) :]
        if line[:1].isalnum() or line.startswith(b"_"):
            continue  # It is a comment, such as `#PBS_O_WORKDIR is ...`.
        if commands_began:
            warnings.append(f"line {number}: directives after the first command are ignored")
            break
        while line.endswith(b"\\") and not _ends_in_a_comment(line):
            _, next_line = next(lines, (0, b""))
            line = line[:-1] + next_line.rstrip().removeprefix(marker)
        directives.append((number, _words_of_directive(line, number, warnings)))
    return directives


def split_words(text: str, *, directive: bool = True) -> list[str]:
    """Splits text as a shell would, but expands nothing. Raises ValueError.

    A directive ends at a comment. In `name="a,b"` it keeps the quotes, which the parser of the list
    needs.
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
        elif character == "\\" and text.startswith(_ESCAPABLE, position + 1):
            position += 1
            word = (word or "") + text[position]
        else:
            word = (word or "") + character
        position += 1
    return words if word is None else [*words, word]


def _words_of_directive(line: bytes, number: int, warnings: list[str]) -> list[str]:
    place = f"line {number} of the script"
    if b"\0" in line:
        raise PbsError(1, "a directive holds a NUL byte", place)
    try:
        words = split_words(line.decode("utf-8", "surrogateescape"))
        return _rejoin_values([_with_hyphen(word, number, warnings) for word in words])
    except ValueError as error:
        raise PbsError(1, str(error), place) from None


def _ends_in_a_comment(line: bytes) -> bool:
    text = line.decode("utf-8", "surrogateescape")
    try:
        return split_words(text) == split_words(f"{text}\n more")
    except ValueError:
        return False  # The quote may close on the next line.


def _with_hyphen(word: str, line: int, warnings: list[str]) -> str:
    """Repairs a flag whose hyphen a word processor has turned into a dash."""
    if word and word[0] in DASHES:
        warnings.append(f"line {line}: read the dash before '{word[1:]}' as a hyphen")
        return "-" + word[1:]
    return word


def _rejoin_values(words: list[str]) -> list[str]:
    """Repairs values that were typed with spaces, as in `-l walltime = 10, mem=1gb`.

    Raises ValueError for a word that seems to belong to a value, if it is not clear how.
    """
    joined: list[str] = []
    flag = ""
    for word in words:
        is_end_of_range = flag in _ARRAY_FLAGS and not word[1:2].isalpha()
        if word.startswith("-") and not is_end_of_range:
            flag = word[:2]
        elif flag and joined[-1] != flag:
            if addition := _continuation(flag, joined[-1], word):
                joined[-1] += addition
                continue
            flag = ""  # A stray word ends the value.
        joined.append(word)
    return joined


def _continuation(flag: str, value: str, word: str) -> str:
    """Returns what the word adds to the flag's value, or nothing if it is no part of that."""
    if flag == "-F":
        return " '" + word.replace("'", "'\"'\"'") + "'"
    if flag == "-M" and "@" in word:
        return f",{word}"
    if flag == "-m" and not word.strip("abe,"):
        return word
    if flag in _ARRAY_FLAGS and not word.strip(f"0123456789{_INDEX_SEPARATORS}"):
        separators = tuple(_INDEX_SEPARATORS)
        if not (value.endswith(separators) or word.startswith(separators)):
            raise ValueError(f"in {flag}, a comma or a hyphen is missing before {word[:80]!r}")
        return word
    return _continuation_of_list(flag, value, word) if flag in _LIST_FLAGS else ""


def _continuation_of_list(flag: str, value: str, word: str) -> str:
    if value.endswith(_LIST_SEPARATORS) or word.startswith(_LIST_SEPARATORS):
        return word
    name, _, amount = value.rpartition("=")
    if flag == "-l" and amount.replace(".", "").isdigit():
        unit = word.lower().partition(",")[0]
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

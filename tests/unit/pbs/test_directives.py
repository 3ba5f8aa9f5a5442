"""Finding the `#PBS` lines of a script, and splitting them into words and options."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.pbs.directives import clean_script, find_directives, split_words
from torsion.pbs.errors import PbsError
from torsion.pbs.getopt import parse_options, split_list

SCRIPT = "#!/bin/sh\n#PBS -N caf\u00e9\n#PBS -l walltime=10\necho hello\n"


def words_of(text, warnings=None):
    return [words for _, words in find_directives(text.encode(), ("#PBS",), warnings or [])]


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.replace("\n", "\r\n").encode(),
        SCRIPT.replace("\n", "\r").encode(),
        SCRIPT.encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_scripts_saved_on_other_systems_are_read_as_the_clean_one(saved):
    assert clean_script(saved, []) == SCRIPT.encode()


@given(st.binary())
def test_a_unix_script_keeps_every_byte(payload):
    script = b"#!/bin/sh\n" * (len(payload) + 1) + payload
    assert clean_script(script, []) == script


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("#PBS -N a  # why", ["-N", "a"]),
        ("  #PBS\t-N 'a#b'", ["-N", "a#b"]),
        ("#PBS \u2013N \u201ca\u201d", ["-N", "a"]),
        ("#PBS -l walltime = 10, mem=1gb", ["-l", "walltime=10,mem=1gb"]),
        ("#PBS -l walltime=10 \\\n  -j oe", ["-l", "walltime=10", "-j", "oe"]),
    ],
)
def test_directives_as_people_type_them(line, words):
    assert words_of(line) == [words]


def test_a_directive_after_the_first_command_draws_a_warning():
    warnings = []
    assert find_directives(b"#PBS -h\ncd\n#PBS -z\n", ("#PBS",), warnings) == [(1, ["-h"])]
    assert warnings == ["line 3: directives after the first command are ignored"]


def test_an_unmatched_quote_names_its_line():
    with pytest.raises(PbsError, match="line 2"):
        words_of("#!/bin/sh\n#PBS -N 'a")


@given(st.lists(st.text("ab '\"#$", min_size=1)))
def test_words_are_split_as_a_shell_would(words):
    assert split_words(shlex.join(words)) == words


def test_options_are_read_as_getopt_would():
    options = {"h": ("", ""), "N": ("NAME", "")}
    found = parse_options(["-hNx", "a", "-N", "-h", "--", "-h"], options)
    assert found == ([("h", ""), ("N", "x"), ("N", "-h")], ["a", "-h"])


def test_lists_respect_quotes_and_escapes():
    assert split_list("A='1,2',B=it's,C=3\\,4") == ["A=1,2", "B=it's", "C=3,4"]


def test_a_backslash_that_ends_a_comment_swallows_no_directive():
    script = b"#PBS -q a # as in C:\\\n#PBS -A '#1' \\\n -N b\n"
    found = find_directives(script, ("#PBS",), [])
    assert found == [(1, ["-q", "a"]), (2, ["-A", "#1", "-N", "b"])]


def test_a_nul_in_a_directive_is_refused_with_its_line():
    with pytest.raises(PbsError, match="line 2"):
        find_directives(b"#!/bin/sh\n#PBS -o ~a\0b\n", ("#PBS",), [])

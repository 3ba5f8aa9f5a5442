"""Putting a row's values into a sweep's command."""

import subprocess

import pytest

from torsion.client.submit.command_template import parse_command
from torsion.model.sweep import Sweep, variable_names
from torsion.pbs.errors import UsageError

COLUMNS = ("", "read depth")
HOSTILE = b"""a  "b' $(echo c) `echo d` * \\ ; {} \n-e"""


def command_for(words, row):
    return Sweep(b"", COLUMNS, 9, parse_command(words, COLUMNS)).command_for(7, row)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("{}", "x y"),
        ("-o={}.{read depth}.{#}", "-o=x y.{}.7"),
        ("{{}}{{other}}", "{}{other}"),
        ("${HOME}", "${HOME}"),
        ("{print $1}", "{print $1}"),
        ("[0-9]{4} {1..3} {a,b}", "[0-9]{4} {1..3} {a,b}"),
        ('{"depth": {read depth}}', '{"depth": {}}'),
        ("", ""),
    ],
)
def test_a_value_stays_within_its_argument(word, expected):
    assert command_for(["echo", word], (b"x y", b"{}")) == [b"echo", expected.encode()]


@pytest.mark.parametrize("shell", ["sh -c", "env bash -e -o pipefail -c", "/bin/bash -uc"])
@pytest.mark.parametrize(
    "argument",
    [
        "{}",
        '"{}"',
        "'{}'",
        '"$(printf %s {})"',
        "\"$(printf %s '{}')\"",
        "\"`printf %s '{}'`\"",
        "\"$(: $((1 << 2)); printf %s '{}')\"",
        "\\\n{} # it's {read depth}",
        '"$(sed 1d <<END\nit\'s\n{}\nEND\n)"',
        "\"$(: <<-'END'\n\tit's\n\tEND\nprintf %s {})\"",
    ],
)
def test_a_shell_never_reads_a_value_as_code(shell, argument):
    row = (HOSTILE, HOSTILE)
    words = command_for([*shell.split(), f"printf '<%s>' {argument}"], row)
    variables = dict(zip(variable_names(COLUMNS), row, strict=True)) | {b"PATH": b"/bin:/usr/bin"}
    assert subprocess.check_output(words, env=variables) == b"<%b>" % HOSTILE


def test_a_number_can_be_used_in_a_shells_arithmetic():
    words = command_for(["sh", "-c", "echo $(({} * {#}))"], (b"6", b""))
    variables = {"TORSION_VALUE": "6", "PBS_ARRAYID": "7"}
    assert subprocess.check_output(words, env=variables) == b"42\n"


@pytest.mark.parametrize(
    "words",
    [
        ["{dose (ml)}"],
        ["{2thet}"],
        ["{seed:03d}"],
        ["{/.}"],
        ["sh", "-c", "python3 - <<'END'\nprint({seed})\nEND"],
    ],
)
def test_a_placeholder_that_would_not_be_replaced_is_refused(words):
    with pytest.raises(UsageError):
        parse_command(words, ("dose (mg)", "2theta", "seed"))


def test_a_script_that_is_only_a_placeholder_runs_the_row():
    assert command_for(["sh", "-c", "{}"], (b"ls | wc", b"")) == [b"sh", b"-c", b"ls | wc"]


def test_columns_whose_names_look_alike_get_different_variables():
    names = variable_names(("a b", "a-b", ""))
    assert names == [b"TORSION_VALUE_a_b", b"TORSION_VALUE_a_b_2", b"TORSION_VALUE"]

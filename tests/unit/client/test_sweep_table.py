"""Reading the table of a sweep, as people really save it."""

import pytest

from torsion.client.submit import sweep_table
from torsion.pbs.errors import UsageError

CLEAN = "name,size\nZoë,1\na b,2\n"


def read(content, warnings=None):
    table = sweep_table.from_csv(content, "t.csv", [] if warnings is None else warnings)
    return [table.columns, *(tuple(row.decode().split("\0")[:-1]) for row in table.rows())]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", ", ").encode(),
        CLEAN.replace("\n", ",,\n,,,\n").encode(),
        f"\n\n{CLEAN}\n \n".encode(),
        f"sep=|\n{CLEAN.replace(',', '|')}".encode(),
        '"name","size"\n"Zoë","1"\n"a b",2'.encode(),
    ],
)
def test_a_spreadsheets_file_gives_the_same_as_a_clean_one(content):
    assert read(content) == [("name", "size"), ("Zoë", "1"), ("a b", "2")]


def test_values_may_hold_delimiters_quotes_and_line_ends():
    assert read(b'a;b\n1,5;"x;""y""\nz"\n')[1] == ("1,5", 'x;"y"\nz')
    assert read(b"weight, kg;height, m\n1,5;2,5\n")[1] == ("1,5", "2,5")
    assert read(b"id,note;remark\n1,a\n")[1] == ("1", "a")
    assert read(b"rate\n0,5\n1,5\n") == [("rate",), ("0,5",), ("1,5",)]


def test_a_short_row_is_filled_up_with_a_warning():
    warnings = []
    assert read(b"a,b\n1\n", warnings)[1] == ("1", "")
    assert "from line 2 on" in warnings[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no rows"),
        (b"a,b\n", "has no rows"),
        (b"a,b\n1,2\n1,2,3\n", "line 3: it has more values"),
        (b'a,b\n1,"2\n3,4\n', "line 3"),
        (b"PK\3\4\0\0", "not a text file"),
        (b"a\n" + b"x" * 120_000, "row 1 of t.csv is longer"),
    ],
)
def test_a_faulty_file_is_refused_with_the_place(content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content)


def test_a_line_is_kept_byte_for_byte():
    warnings = []
    table = sweep_table.from_lines(b"\xef\xbb\xbf a\t\r\n\n\xff,'\n", "lines", warnings)
    assert "ends in a space" in warnings[0]
    assert list(table.rows()) == [b" a\t\0", b"\xff,'\0"]

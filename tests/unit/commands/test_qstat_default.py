"""How qstat wraps long values and shortens long ids."""

from hypothesis import given
from hypothesis import strategies as st

from torsion.commands.pbs.formats.qstat_default import FullFormatter, table_line


def full_text(row, *, wrap):
    return FullFormatter(wrap=wrap).format_row(row)


def test_long_values_wrap_where_torque_wraps_them():
    directories = "/usr/local/batch/bin:/usr/local/batch/sbin:/usr/local/batch/maui/bin"
    value = (
        f"PBS_O_QUEUE=batch,PBS_O_HOME=/home/alice,PBS_O_LOGNAME=alice,PBS_O_PATH={directories}"
        ":/usr/local/batch/maui/sbin:/usr/sbin:/usr/bin:/sbin:/bin,PBS_O_SHELL=/bin/bash,"
        "PBS_O_LANG=C,PBS_O_WORKDIR=/home/alice,PBS_O_HOST=head.example.org"
    )
    assert full_text(f"1.head\0Variable_List\0{value}", wrap=True).splitlines()[1:-1] == [
        "    Variable_List = PBS_O_QUEUE=batch,PBS_O_HOME=/home/alice,",
        "\tPBS_O_LOGNAME=alice,",
        "\tPBS_O_PATH=/usr/local/batch/bin:/usr/local/batch/sbin:/usr/local/batc",
        "\th/maui/bin:/usr/local/batch/maui/sbin:/usr/sbin:/usr/bin:/sbin:/bin,",
        "\tPBS_O_SHELL=/bin/bash,PBS_O_LANG=C,PBS_O_WORKDIR=/home/alice,",
        "\tPBS_O_HOST=head.example.org",
    ]


@given(st.text("ab,= ", max_size=400))
def test_wrapping_loses_nothing(value):
    row = f"1.head\0comment\0{value}"
    assert full_text(row, wrap=True).replace("\n\t", "") == full_text(row, wrap=False)


def test_a_long_server_name_is_cut_but_never_the_number():
    row = "\0".join([f"123456789012[1234567890123].{'s' * 60}", "n", "u", "0", "Q", "q"])
    assert table_line(row).split() == ["123456789012[1234567890123]", "n", "u", "0", "Q", "q"]

"""Every listing still shows every job when some records are damaged."""

import pytest

from tests.support.rig import Rig
from tests.support.rig_session import RigSession
from tests.unit.rules.test_damaged_records import cut_short
from torsion.client.api import Client
from torsion.commands.maui import checkjob, common, diagnose, showq
from torsion.commands.pbs import qselect, qstat, tracejob
from torsion.commands.torsion import main
from torsion.pbs.errors import PbsError

JOBS = "0 1 2[1] 2[2] 2[3] 3"
COMMANDS = [
    (qstat, "-t"),
    (qstat, "-t -f"),
    (qstat, "-t -x"),
    (qstat, "-t -F json"),
    (qstat, "-t -n -s"),
    (qstat, f"-f {JOBS}"),
    (showq, ""),
    (showq, "-r"),
    (showq, "-i"),
    (showq, "-b"),
    (showq, "-c"),
    (showq, "--xml"),
    (showq, "-c --xml"),
    (qselect, "-r y"),
    (diagnose, "-p"),
    (diagnose, "-q"),
    (checkjob, f"-v {JOBS}"),
    (checkjob, f"--xml {JOBS}"),
    (tracejob, JOBS),
    (main, "history --since all"),
    (main, "usage --since all"),
    (main, f"why {JOBS} 2[]"),
]


def damaged_rig(table):
    """Returns a rig with a damaged table, and a finished, a running, an array and a held job."""
    rig = Rig([2])
    for fields in ({}, {}, {"array": "1-3"}, {"held": True}):
        rig.submit("low", variables={b"COLOUR": b"green"}, **fields)
    rig.end(0)
    rig.end(2, 1)
    cut_short(rig, table, "1", "content" if table == "contents" else "record")
    rig.restart()
    return rig


@pytest.mark.parametrize("table", ["jobs", "specs", "runs", "contents"])
def test_every_command_and_layout_works_with_damaged_records(monkeypatch, capsys, table):
    session = RigSession(damaged_rig(table))
    monkeypatch.setattr(Client, "_ask", lambda _, request: session.ask(request))
    for module in (qstat, showq, qselect, diagnose, common, tracejob):
        monkeypatch.setattr(module, "Session", lambda: session)
    for module, words in COMMANDS:
        assert module.main(words.split()) == 0, (module, words)
        assert capsys.readouterr().err == ""
    for layout in ("brief", "alternate", "full", "document", "schedule", "diagnosis", "facts"):
        assert len(session.rows(layout=layout, elements=True)) == 6
    client = Client("/nonexistent")
    assert len(client.search()[0]) == 4 and client.next_events(0)[0]


@pytest.mark.parametrize("table", ["specs", "contents"])
def test_a_listing_says_which_record_is_damaged(table):
    session = RigSession(damaged_rig(table))
    (row,) = session.rows(layout="full", target="0")
    assert "is damaged" in row.partition("\0comment\0")[2]
    with pytest.raises(PbsError, match="its script is damaged"):
        session.rows(layout="script", target="0")

"""Reading RemoveIPC from logind's configuration files."""

import pytest

from torsion.daemon.logind import removes_ipc

MAIN = "etc/systemd/logind.conf"
DROP_INS = "systemd/logind.conf.d"
BOOTED = {"run/systemd/system/any": ""}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, False),
        ({MAIN: "#RemoveIPC=yes"}, False),
        (BOOTED, True),
        (BOOTED | {MAIN: "#RemoveIPC=yes"}, True),
        (BOOTED | {MAIN: "#RemoveIPC=no"}, False),
        (BOOTED | {MAIN: "RemoveIPC = off\n#RemoveIPC=yes"}, False),
        ({MAIN: "RemoveIPC=no", f"usr/lib/{DROP_INS}/1.conf": "RemoveIPC=true"}, True),
        ({f"usr/lib/{DROP_INS}/1.conf": "RemoveIPC=yes", f"etc/{DROP_INS}/1.conf": ""}, False),
        (
            {f"run/{DROP_INS}/2.conf": "RemoveIPC=0", f"etc/{DROP_INS}/1.conf": "RemoveIPC=1"},
            False,
        ),
    ],
)
def test_remove_ipc_is_read_as_logind_reads_it(tmp_path, files, expected):
    for name, text in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"[Login]\n{text}\n")
    assert removes_ipc(str(tmp_path)) is expected

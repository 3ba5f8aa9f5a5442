"""Which mounts the health check looks at, and what the probe counts as a failure."""

import errno
import os

import pytest

from torsion.node.health import filesystem_probe
from torsion.node.health.mounts import MountChecks, Mounts

LOCAL = "/dev/sda1 / ext4 rw 0 0\nnfsd /proc/fs/nfsd nfsd rw 0 0\nf /sys/f fusectl rw 0 0\n"
HOME = "head:/home /home nfs4 rw 0 0\n"


def fuse(point, uid):
    return f"remote {point} fuse.sshfs rw,user_id={uid},group_id={uid},allow_other 0 0\n"


def test_a_mount_that_one_user_can_break_does_not_make_the_node_unhealthy():
    mounts = (
        f"{LOCAL}{HOME}{fuse('/home/alice/far', 2001)}{fuse('/opt/tools', 0)}"
        f"head:/b /lab/bob nfs4 rw 0 0\n{fuse('/lab/bob', 2002)}head:/c /lab/bob/c nfs4 rw 0 0\n"
        "auto /users autofs rw 0 0\nhead:/olga /users/olga nfs4 rw 0 0\n"
        "head:/home/.snapshot/1 /home/.snapshot/1 nfs4 rw 0 0\n"
    )
    chooser = Mounts()
    answering = ["/home/.snapshot/1", "/opt/tools", "/users/olga"]
    assert chooser.choose(mounts, "") == MountChecks(answering, ["/home"], [])
    assert chooser.choose(LOCAL + HOME, "") == MountChecks([], ["/home"], [])


def test_a_network_mount_in_fstab_must_be_mounted():
    fstab = (
        "# old:/x /x nfs defaults\n\n/dev/sdb1 /local ext4 defaults\nhead:/home /home/ nfs rw\n"
        "head:/d\t/my\\040data\tlustre\tnofail 0 0\n/dev/sdc /san ocfs2 _netdev 0 0\n"
        "head:/b /backup nfs noauto 0 0\nhead:/l /lazy nfs x-systemd.automount 0 0\n"
    )
    assert Mounts().choose(LOCAL + HOME, fstab).missing == ["/my data", "/san"]


def test_a_mount_that_was_there_at_first_counts_as_missing_until_an_admin_accepts_that():
    chooser = Mounts()
    chooser.choose(LOCAL + HOME, "")
    chooser.choose(f"{LOCAL}{HOME}head:/b /mnt nfs rw 0 0\n", "")
    assert chooser.choose(LOCAL, "").missing == ["/home"]
    chooser.reset_baseline()
    assert chooser.choose(LOCAL, "").missing == []


@pytest.mark.parametrize(
    ("kind", "number", "fails"),
    [
        ("working", errno.ESTALE, True),
        ("working", errno.EIO, True),
        ("working", errno.EACCES, False),
        ("answering", errno.ESTALE, False),
    ],
)
def test_the_probe_tells_a_failure_from_a_refusal(monkeypatch, capsys, kind, number, fails):
    def statvfs(path):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "statvfs", statvfs)
    filesystem_probe.main("", f"{kind}:/home")
    last_line = f"the file system at /home has failed: {os.strerror(number)}" if fails else ""
    assert capsys.readouterr().out == f"/home\n{last_line}\n"

"""The commands, in three families: TORQUE's (`pbs`), Maui's (`maui`) and `torsion`."""

import sys

# Every command can also be imported as `torsion.commands.NAME`, without its family. That name is
# written into systemd units, crontabs and the wrappers on running jobs' PATH, which all outlive
# an upgrade, so it must not depend on where the module is.
__path__ += [f"{__path__[0]}/pbs", f"{__path__[0]}/maui"]

_report = sys.excepthook
# Ctrl-C may come while a command's modules load, before anything of its own can catch it.
sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else _report(kind, *rest)

# Secrets leave the command line before those modules load, which takes most of a command's time.
_SECRET_MARKS = ("torsion://", "torsion_", "postgresql://", "postgres://")
if _secrets := [
    word
    for word in sys.argv[1:]
    if word.startswith(_SECRET_MARKS) or word.partition("=")[2].startswith(_SECRET_MARKS)
]:
    from torsion.commands.common.hide_secrets import hide

    hide(_secrets)

"""The commands, in three families: TORQUE's (`pbs`), Maui's (`maui`) and `torsion`.

Each command has a module with a function `run`, which is its entry point. Most also have `COMMAND`,
which defines the options and the help, and `main`, which does the work and returns the exit code.
"""

import sys

# Every command can also be imported as `torsion.commands.NAME`, without its family. That name is
# written into systemd units, crontabs and the wrappers on running jobs' PATH, which all outlive
# an upgrade, so it must not depend on where the module is.
__path__ += [f"{__path__[0]}/pbs", f"{__path__[0]}/maui"]

_SECRET_PREFIXES = ("torsion://", "torsion_", "postgresql://", "postgres://")
_original_excepthook = sys.excepthook


def _report_unless_interrupted(kind: type[BaseException], *details: object) -> None:
    if kind is not KeyboardInterrupt:
        _original_excepthook(kind, *details)  # type: ignore[arg-type]


def _is_secret(word: str) -> bool:
    """Whether the word is a token or a store's URL, by itself or as in `--option=SECRET`."""
    return word.startswith(_SECRET_PREFIXES) or word.partition("=")[2].startswith(_SECRET_PREFIXES)


# Ctrl-C may come while a command's modules load, before the command itself can catch it.
sys.excepthook = _report_unless_interrupted

# Secrets leave the command line before those modules load, which takes most of a command's time.
_secrets = [word for word in sys.argv[1:] if _is_secret(word)]
if _secrets:
    from torsion.commands.common.hide_secrets import hide_from_ps

    hide_from_ps(_secrets)

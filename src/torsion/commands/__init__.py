"""One module for each command, and the report formats."""

import sys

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
    from torsion.commands.secret_words import hide

    hide(_secrets)

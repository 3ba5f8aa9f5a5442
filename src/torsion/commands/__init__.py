"""One module for each command, and the report formats."""

import sys

_report = sys.excepthook
# Ctrl-C may come while a command's modules load, before anything of its own can catch it.
sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else _report(kind, *rest)

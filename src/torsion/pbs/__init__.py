"""The PBS language: ids, sizes, times, directives, qmgr's grammar and errors. It does no I/O."""

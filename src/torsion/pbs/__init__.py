"""The PBS language: ids, sizes, times, directives, qmgr's grammar and error codes. Pure."""

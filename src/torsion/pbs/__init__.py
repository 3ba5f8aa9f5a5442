"""The PBS dialect: job options, resources, ids, directives, qmgr's grammar and error texts.

Nothing here does any I/O.
"""

"""Maui's and Moab's commands, such as showq, checkjob and msub.

Each command has a module of its name. The other modules hold what several commands share. The
layouts match Maui's to the column, because programs parse them.
"""

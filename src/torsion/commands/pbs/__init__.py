"""TORQUE's commands, such as qsub, qstat and qmgr.

Each command has a module of its name. The other modules hold what several commands share.
"""

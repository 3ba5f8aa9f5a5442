"""TORQUE's commands, such as qsub, qstat and qmgr. Each has one module."""

"""Maui's and Moab's commands, such as showq, checkjob and msub. Each has one module."""

"""Torsion: a batch system for Linux clusters that speaks TORQUE's language."""

__version__ = "0.1.0"

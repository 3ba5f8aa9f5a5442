"""Benchmarks of Torsion's speed and memory. docs/performance.md gives their results.

A benchmark is a function that yields rows of the report, and `__main__.py` lists them all. Where
possible, a benchmark compares Torsion with a baseline that it measures in the same run.
"""

"""The benchmark `growth`, which measures how the cost of each command grows with the cluster.

cases.py       the commands and REST routes that are measured
dimensions.py  the ways in which a cluster is made large
site.py        the cluster that the cases run on
measuring.py   runs the cases on one site
meters.py      measures CPU time, memory and stalls
report.py      compares the costs at two sizes
"""

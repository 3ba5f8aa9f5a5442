"""Decides which waiting job starts next, and on which nodes. This package does no I/O.

Start with `scheduler.py`, which is the interface, and `scheduling_pass.py`, which is the algorithm.
The package uses these terms throughout:

- A *request group* is all that the scheduler knows of a waiting job: its owner, its queue and the
  resources that it asks for. Jobs of one group are interchangeable, and wait in one *pending
  queue*. Most costs grow with the number of pending queues, and not with the number of jobs.
- A job's *effective policy* is what the settings make of its request group: its credentials, its
  limits, and the reservations that it may use.
- A request has *chunks*, and a chunk has a number of equal *pieces*, each of which is on one node.
  `nodes=4:ppn=8` is one chunk of four pieces.
- A node's *timeline* is the list of its *occupancies*: the resources that each run or reservation
  holds, from when until when.
- A *backfill reservation* keeps nodes for a waiting job, from a planned start time. A *starvation
  reservation* is the one for the job that has waited longest, and a *preemptor's reservation* keeps
  what a job's victims free. A plain *reservation* is an administrative or standing one.
- The *epoch* is a counter that rises whenever it may have changed whether a job could ever fit.
  Conclusions such as "this job never fits" are cached for one epoch.
- A *generic resource*, such as a licence, is planned as a *pool*: a node that has no names, and
  one slot for each unit.
"""

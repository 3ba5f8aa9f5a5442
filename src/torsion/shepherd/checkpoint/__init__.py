"""Taking a checkpoint image of a run, and restarting a run from one.

Three processes take part. The shepherd directs the work (`coordinator`), the executor brings the
job to rest (`quiesce`), and a checkpoint worker does everything that is slow (`dump_restore`).
"""

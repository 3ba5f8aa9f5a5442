#!/usr/bin/env python3
"""Sends a few figures to Ganglia. Run it from cron, with the Python that has Torsion."""

import subprocess

import torsion

summary = torsion.Client().summary()
figures = {
    "running_jobs": sum(queue.running for queue in summary.queues),
    "suspended_jobs": sum(queue.suspended for queue in summary.queues),
    "queued_jobs": sum(queue.queued for queue in summary.queues),
    "used_slots": summary.used_slots,
    "down_nodes": summary.nodes.get("down", 0),
    "problems": summary.serious_findings,
}
for name, value in figures.items():
    options = [f"--name=torsion_{name}", f"--value={value}", "--type=uint32", "--group=torsion"]
    subprocess.run(["gmetric", *options], check=True)

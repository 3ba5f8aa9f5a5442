"""Scenarios that use dask-jobqueue's PBSCluster."""

import os
import threading
from pathlib import Path

import dask
import dask.bag
from dask_jobqueue import PBSCluster
from distributed import Client, KilledWorker
from scenario import PATIENCE_S, play, wait_until

LOOPBACK = "127.0.0.1"


def make_cluster():
    return PBSCluster(
        cores=2,
        processes=1,
        memory="1GB",
        walltime="00:10:00",
        queue="batch",
        account="physics",
        log_directory="logs",
        nanny=False,
        scheduler_options={
            "host": LOOPBACK,
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK}:0",
        },
        worker_extra_args=[
            f"--host={LOOPBACK}",
            "--no-dashboard",
            f"--dashboard-address={LOOPBACK}:0",
        ],
    )


def job_ids(client):
    return sorted(client.run(lambda: os.environ["PBS_JOBID"]).values())


def compute():
    with make_cluster() as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, PATIENCE_S)
        squares = dask.bag.range(1000, npartitions=8).map(lambda number: number**2)
        return {
            "sum": squares.sum().compute(),
            "error": type(client.submit(divmod, 1, 0).exception()).__name__,
            "jobs": job_ids(client),
        }


def crash():
    dask.config.set({"distributed.scheduler.allowed-failures": 0})
    with make_cluster() as cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        client.wait_for_workers(1, PATIENCE_S)
        (job,) = job_ids(client)
        error = client.submit(os._exit, 3).exception(PATIENCE_S)
        # Closing the cluster deletes its jobs, so this one has to end first.
        wait_until(lambda: "job_state = C" in os.popen(f"qstat -f {job}").read())
        return {"job": job, "killed": isinstance(error, KilledWorker)}


def cancel():
    """The cluster has room for two of the three jobs."""

    def stay_busy(marker):
        marker.touch()
        threading.Event().wait()

    with make_cluster() as cluster, Client(cluster) as client:
        cluster.scale(jobs=3)
        client.wait_for_workers(2, PATIENCE_S)
        running = job_ids(client)
        markers = {
            worker: Path(f"busy-{n}").absolute() for n, worker in enumerate(client.nthreads())
        }
        futures = [
            client.submit(stay_busy, path, workers=[worker]) for worker, path in markers.items()
        ]
        wait_until(lambda: all(path.exists() for path in markers.values()))
        cluster.scale(jobs=0)
        wait_until(lambda: not client.nthreads() and not cluster.workers)
        client.cancel(futures)
        return {"running": running, "futures": [future.status for future in futures]}


if __name__ == "__main__":
    play(compute, crash, cancel)

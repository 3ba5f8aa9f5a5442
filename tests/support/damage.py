"""Damaging the journals of running jobs, each in a different way, while pbs_mom is down."""

import shutil

import psutil

from tests.support.findings import await_finding
from tests.support.shell import is_alive, kill_all, number_of, wait_until


def cut_before_began(path):
    """Cuts the journal between two records, so that the run seems never to have begun."""
    data = path.read_bytes()
    start_of_record = len(b"size") + len(b"\xddsize") + len(b"\xdbsize")
    path.write_bytes(data[: data.index(b"began") - start_of_record])


DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": cut_before_began,
    "garbled": lambda path: path.write_bytes(b"\xff" * 300),
    "removed": lambda path: path.unlink(),
}


def start_jobs(user):
    """Starts a job for each kind of damage. Each notes its start and leaves a detached child."""
    before = "echo $PBS_JOBID >> starts; setsid sleep 600 &"
    return [user.start_gated("-r", "n", before=before, then="exit 7") for _ in DAMAGES]


def damage_journals(home, jobs, *, remove_directory):
    directory = home / "mom_priv/journal"
    for (job_id, _), damage in zip(jobs, DAMAGES.values(), strict=True):
        (path,) = directory.glob(f"*-{number_of(job_id)}-1.*")
        damage(path)
    if remove_directory:
        shutil.rmtree(directory)


def processes_of(jobs):
    shells = [shell for _, shell in jobs]
    children = [child for shell in shells for child in shell.children()]
    return shells + [child for child in children if _is_long_sleep(child)]


def kill_shepherds(find_processes):
    """Kills the shepherds, but first the fork server, which would kill their jobs."""
    for name in ("pbs_forkserver", "pbs_shepherd"):
        kill_all(lambda name=name: find_processes(name))


def check_ended_once(user, admin, jobs, processes, exit_status):
    ends = [user.wait_for(job_id) for job_id, _ in jobs]
    assert [(end["exit_status"], end["start_count"]) for end in ends] == [(exit_status, "1")] * 4
    assert (user.work / "starts").read_text().split() == [job_id for job_id, _ in jobs]
    wait_until(lambda: not any(map(is_alive, processes)), "the jobs' processes to end")
    await_finding(admin, "", f"the journal of job {number_of(jobs[0][0])}", serious=False)
    return ends


def _is_long_sleep(process):
    try:
        return process.cmdline() != ["sleep", "0.05"]
    except psutil.Error:
        return False

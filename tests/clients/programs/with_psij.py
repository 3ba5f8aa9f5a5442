"""Scenarios that use PSI/J."""

from datetime import timedelta
from pathlib import Path

from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.pbs_base import PBSExecutorConfig
from scenario import PATIENCE_S, play, wait_until


def make_executor(name):
    config = PBSExecutorConfig(queue_polling_interval=0.2, initial_queue_polling_delay=0)
    return JobExecutor.get_instance(name, config=config)


def submit(executor, command, **settings):
    spec = JobSpec(
        executable="/bin/sh",
        arguments=["-c", command],
        directory=Path.cwd(),
        attributes=JobAttributes(timedelta(minutes=10), queue_name="batch", account="physics"),
        **settings,
    )
    job = Job(spec)
    executor.submit(job)
    return job


def outcome(job):
    status = job.wait(timedelta(seconds=PATIENCE_S))
    return {"id": job.native_id, "state": str(status.state), "exit code": status.exit_code}


def compute(name):
    executor = make_executor(name)
    job = submit(
        executor,
        'echo "$GREETING" >> greetings',
        environment={"GREETING": "hello"},
        resources=ResourceSpecV1(node_count=1, processes_per_node=2, memory=256 << 20),
        launcher="multiple",
    )
    finished = outcome(job)
    executor.attach(attached := Job(), job.native_id)
    return {"submitted": finished, "attached": outcome(attached)}


def fail(name):
    executor = make_executor(name)
    return outcome(submit(executor, "exit 3"))


def cancel(name):
    executor = make_executor(name)
    whole_node = ResourceSpecV1(node_count=1, exclusive_node_use=True)
    running = submit(executor, "touch started; sleep 600", resources=whole_node)
    wait_until(lambda: Path("started").exists() and running.status.state == JobState.ACTIVE)
    waiting = submit(executor, "true")
    waiting.cancel()
    running.cancel()
    return [outcome(running), outcome(waiting)]


if __name__ == "__main__":
    play(compute, fail, cancel)

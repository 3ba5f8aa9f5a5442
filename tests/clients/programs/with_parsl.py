"""Parsl asks for its blocks' states once a minute, and has no setting for that. So these ask the
provider themselves, through the method that Parsl calls."""

import os
import shlex
from pathlib import Path

import parsl
from parsl.app.errors import BashExitFailure
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SimpleLauncher
from parsl.providers import PBSProProvider, TorqueProvider
from scenario import PATIENCE_S, play, wait_until


def make_provider(name):
    return {"torque": TorqueProvider, "pro": PBSProProvider}[name](
        queue="batch",
        account="physics",
        walltime="00:10:00",
        launcher=SimpleLauncher(),
        worker_init=f"export SPT_NOENV=1 PATH={shlex.quote(os.environ['PATH'])}",
    )


def states(provider, *jobs):
    return [status.state.name for status in provider.status(jobs)]


@parsl.python_app
def square(number):
    return number**2


@parsl.python_app
def add(*numbers):
    import os

    return sum(numbers), os.environ["PBS_JOBID"]


@parsl.bash_app
def shell(command):
    return command


def compute(name):
    provider = make_provider(name)
    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=1, provider=provider
    )
    config = parsl.Config(executors=[executor], strategy_period=0.2, usage_tracking=0)
    with parsl.load(config):
        total, job = add(*map(square, range(20))).result(PATIENCE_S)
        failure = shell("exit 7").exception(PATIENCE_S)
        assert isinstance(failure, BashExitFailure), failure
        during = states(provider, job)
    wait_until(lambda: states(provider, job) == ["COMPLETED"])
    return {"sum": total, "job": job, "app's exit code": failure.exitcode, "during": during}


def fail_and_cancel(name):
    provider = make_provider(name)
    provider.script_dir = os.getcwd()
    failing = provider.submit("echo broken >&2; exit 3", 1)
    running = provider.submit(f"touch {shlex.quote(os.getcwd())}/started; sleep 600", 1)
    provider.scheduler_options = "#PBS -h"
    held = provider.submit("true", 1)
    jobs = failing, running, held
    wait_until(lambda: Path("started").exists() and states(provider, failing) == ["COMPLETED"])
    before = states(provider, *jobs)
    cancelled = provider.cancel([running, held])
    wait_until(lambda: states(provider, *jobs) == ["COMPLETED"] * 3)
    return {"jobs": jobs, "before": before, "cancelled": cancelled}


if __name__ == "__main__":
    play(compute, fail_and_cancel)

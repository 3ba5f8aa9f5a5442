"""The scheduler alone, with a clock that the test moves and runs that the test ends."""

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import PolicyDefaults, SchedulerConfig
from torsion.model.settings import Hardware, Node, Server
from torsion.pbs import resources
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.config import maui_parser
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler

GB = 2**30
MIDNIGHT = 1_800_057_600.0


def node(name, slots=4, gigabytes=8, gpus=0, properties=()) -> Node:
    hardware = Hardware(slots, gigabytes * GB, slots, gpus=gpus)
    return Node(name, properties=properties, hardware=hardware)


def request_group(text="", user="ada", queue="batch", group="lab", **fields) -> RequestGroup:
    """`text` is a list of resources, as for `qsub -l`."""
    asked = dict(item.split("=", 1) for item in text.split(",") if item)
    request = resources.to_request(resources.normalized(asked))
    return RequestGroup(user, group, "", queue, request, **fields)


class Bench:
    """A scheduler with these nodes in service, and a policy in the syntax of maui.cfg."""

    def __init__(self, nodes, policy="", base=PolicyDefaults.DEFAULT):
        parsed = maui_parser.read(policy, "test")
        assert not parsed.errors and not parsed.ignored, (parsed.errors, parsed.ignored)
        configuration = SchedulerConfig(base, parsed.settings)
        self.scheduler: Scheduler = Scheduler(configuration, Server("", ""), {}, lambda at: 0)
        self.now = MIDNIGHT
        # Each of these is by job number.
        self.jobs: list[Job] = []
        self.running: dict[int, RunningJob] = {}
        self.started: dict[int, RunningJob] = {}
        for record in nodes:
            self.scheduler.resources.define(record)
            self.scheduler.resources.set_in_service(record.name, True)

    def reserve(self, reservation):
        self.scheduler.settings.add_reservation(reservation)

    def submit(self, request="", **fields) -> int:
        """Submits a job, given its request group or the arguments for one. Returns its number."""
        if isinstance(request, str):
            request = request_group(request, **fields)
        job = Job(len(self.jobs), request, self.now, self.now, eligible_at=self.now)
        self.jobs.append(job)
        self.scheduler.enqueue(job)
        return job.number

    def start(self, request="", **fields) -> int:
        """Submits a job that must start at once."""
        number = self.submit(request, **fields)
        assert number in self.schedule()
        return number

    def schedule(self) -> list[int]:
        """Runs passes until none is due, and returns the numbers of the jobs that start."""
        numbers = []
        while True:
            for job, allocations in self.scheduler.starts(self.now):
                walltime_s = job.request_group.request.walltime_s
                run = RunningJob(job.number, None, allocations, self.now, walltime_s)
                self.scheduler.begin(run, job.request_group, self.now)
                self.scheduler.withdraw(job)
                self.running[job.number] = self.started[job.number] = run
                numbers.append(job.number)
            if self.scheduler.due_at > self.now:
                return numbers

    def end(self, *numbers):
        for number in numbers:
            run = self.running.pop(number)
            for part in range(len(run.allocations)):
                self.scheduler.release(run, part)
            self.scheduler.finish(run, self.now, self.now, 0, typical=True)

    def after(self, seconds, *ending) -> list[int]:
        """Moves the clock, ends these jobs, and returns the jobs that then start."""
        self.now += seconds
        self.end(*ending)
        return self.schedule()

    def nodes_of(self, number) -> list[str]:
        return [allocation.node for allocation in self.started[number].allocations]

    def forecast(self) -> Forecast:
        return self.scheduler.forecast(self.now)

    def starts_in(self, number: int) -> float:
        """Returns the seconds until the job should start."""
        return self.forecast().start_estimate(self.jobs[number]).start - self.now

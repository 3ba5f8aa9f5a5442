"""The scheduler alone, with a clock that a test moves and runs that it ends."""

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import PolicyDefaults, SchedulerConfig
from torsion.model.settings import Hardware, Node, Server
from torsion.pbs import resources
from torsion.scheduler.config import maui_parser
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler

GB = 2**30
MIDNIGHT = 1_800_057_600.0


def node(name, slots=4, gigabytes=8, gpus=0, properties=()):
    return Node(
        name, properties=properties, hardware=Hardware(slots, gigabytes * GB, slots, gpus=gpus)
    )


def shape(text="", user="ada", queue="batch", **fields):
    asked = dict(item.split("=", 1) for item in text.split(",") if item)
    request = resources.to_request(resources.normalized(asked))
    return RequestGroup(user, fields.pop("group", "lab"), "", queue, request, **fields)


class Bench:
    def __init__(self, nodes, policy="", base=PolicyDefaults.DEFAULT):
        reading = maui_parser.read(policy, "test")
        assert not reading.errors and not reading.ignored, (reading.errors, reading.ignored)
        configuration = SchedulerConfig(base, reading.settings)
        self.scheduler = Scheduler(configuration, Server("", ""), {}, lambda at: 0)
        self.now = MIDNIGHT
        self.jobs, self.running, self.started = [], {}, {}
        for each in nodes:
            self.scheduler.capacity.define(each)
            self.scheduler.capacity.set_in_service(each.name, True)

    def reserve(self, reservation):
        self.scheduler.settings.add_reservation(reservation)

    def submit(self, what="", **fields):
        wanted = shape(what, **fields) if isinstance(what, str) else what
        self.jobs.append(
            job := Job(len(self.jobs), wanted, self.now, self.now, eligible_at=self.now)
        )
        self.scheduler.enqueue(job)
        return job.number

    def start(self, what="", **fields):
        number = self.submit(what, **fields)
        assert number in self.schedule()
        return number

    def schedule(self):
        """The jobs that start."""
        numbers = []
        while True:
            for job, allotments in self.scheduler.starts(self.now):
                claim = RunningJob(
                    job.number, None, allotments, self.now, job.shape.request.walltime_s
                )
                self.scheduler.begin(claim, job.shape, self.now)
                self.scheduler.withdraw(job)
                self.running[job.number] = self.started[job.number] = claim
                numbers.append(job.number)
            if self.scheduler.due_at > self.now:
                return numbers

    def end(self, *numbers):
        for claim in map(self.running.pop, numbers):
            for rank in range(len(claim.allotments)):
                self.scheduler.release(claim, rank)
            self.scheduler.finish(claim, self.now, self.now, 0, typical=True)

    def after(self, seconds, *ending):
        self.now += seconds
        self.end(*ending)
        return self.schedule()

    def nodes_of(self, number):
        return [allotment.node for allotment in self.started[number].allotments]

    def forecast(self):
        return self.scheduler.forecast(self.now)

    def starts_in(self, number):
        return self.forecast().prospect(self.jobs[number]).start - self.now

"""Users who submit a mix of jobs, interfere with them, and keep a record of what they are told."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from pathlib import Path

from tests.chaos.site import now

COUNT_TO = 40
# Each line of a ledger is: what, job, time, pid, host, whether it is its owner, and more.
_HEAD = """#!{shell}
set -f  # An element's id is also a pattern.
read -r host </proc/sys/kernel/hostname
[ -O /mnt/{user} ] && self=yes || self=no
{identity}
note() {{ clock; echo $1 $PBS_JOBID $at $me $host $self $2 >>/mnt/{user}; }}
while read -r node; do nodes=$nodes,$node; done <"$PBS_NODEFILE"
note "${{TORSION_RESTART_COUNT:+re}}began" $nodes
"""
_PLAIN = {"shell": "/bin/sh", "identity": "me=$$; clock() { read -r at _ </proc/uptime; }"}
# A job that CRIU saves has its own pids and uptime. So it takes a number that no process has, and
# works the true uptime out from the date, which is true for jobs.
_BOOTED_AT_US = round((time.time() - now()) * 1e6)
_UNDER_CRIU = {
    "shell": "/bin/bash",
    "identity": "me=$((5000000 + RANDOM))"
    f"; clock() {{ at=$((${{EPOCHREALTIME/./}} - {_BOOTED_AT_US}))e-6; }}",
}
_TAIL = """
echo "$PBS_JOBID $me" || note unwritten
status=$((me % 4 ? 0 : me % 97))
note ended $status
exit $status
"""
_BODIES = {
    "short": "",
    "long": "sleep $(($$ % 4 + 1))",
    "untidy": "setsid sleep 999 & note left $!",
    "parallel": "pbsdsh -u sleep 1 || note taskless",
    "overrun": "sleep 999",
    "saving": f"""n=0; trap leaving=yes USR1
[ -z "$TORSION_RESTART_COUNT" ] || read -r n <"$TMPDIR/state" || note stateless
while [ $n -lt {COUNT_TO} ] && [ -z "$leaving" ]; do
    echo $((n += 1)) || note unwritten; sleep 0.1
done
echo $n >"$TMPDIR/state"
[ -z "$leaving" ] || {{ note saved; exit 85; }}""",
    "criu": f"""for ((n = 1; n <= {COUNT_TO}; n++)); do
    echo $n || note unwritten; note step $n; sleep 0.1
done""",
}
_WEIGHTS = {"short": 1000, "long": 12, "untidy": 20, "parallel": 4, "overrun": 2, "saving": 6}
_JOBS_PER_CRIU_JOB = 150


@dataclass
class Submission:
    name: str
    user: str
    kind: str
    rerunnable: str  # "y", "n" or empty.
    elements: int
    asked_at: float
    awaits: tuple[str, str] | None = None  # A condition, and a job's id.
    job_id: str | None = None
    refusal: str = ""
    deleted_at: float | None = None  # When that was first asked.
    released_at: float | None = None  # Of one that was submitted held: when that was asked.
    held: bool = False

    def ids(self):
        indices = range(1, self.elements + 1)
        return [self.job_id.replace("[]", f"[{number}]") for number in indices] or [self.job_id]


class HistoryRow:
    def __init__(self):
        self.submissions = {}  # By name.
        self.trespasses = []  # What a user was allowed to do to another's job.
        self.jobs = 0  # With each element as one.
        self.names = count()


class User:
    def __init__(self, login, name, told, random):
        self.name, self._login, self._told, self._random = name, login, told, random
        program = Path(__file__).with_name("agent.py").read_text()
        self._agent = login.spawn(sys.executable, "-c", program, stdin=subprocess.PIPE)
        self._turn = threading.Lock()
        self._recent, self._errands, self._order = [], [], count()

    def work(self, wanted, has_room, stop):
        """Submits jobs and runs errands until no more jobs are wanted and every errand is done."""
        while not stop.is_set() and (wanted() or self._errands):
            if self._errands and self._errands[0][0] <= now():
                self._run_errand(*heappop(self._errands)[2:])
            elif has_room() and (plans := self._next_plans()):
                self.submit(plans)
            else:
                stop.wait(0.02)

    def submit_to(self, node):
        self.submit([self._plan("short", resources={"nodes": node}) for _ in range(3)])

    def submit(self, plans):
        if len(plans) == 1:
            answers = [self._qsub(plans[0][1])]
        else:
            answers = self._call("submit", [fields for _, fields in plans])
            answers = answers if isinstance(answers, list) else [answers] * len(plans)
        for (submission, _), answer in zip(plans, answers, strict=True):
            if isinstance(answer, dict):
                submission.refusal = answer["refused"]
                continue
            submission.job_id = answer
            self._told.jobs += submission.elements or 1
            self._recent = [*self._recent[-20:], submission]
            self._plan_errands(submission)

    def _next_plans(self):
        return [self._draw() for _ in range(self._random.randint(1, 20))]

    def _draw(self):
        random, fields = self._random, {}
        (kind,) = random.choices(list(_WEIGHTS), _WEIGHTS.values())
        if kind == "short" and random.random() < 0.03:
            fields["array"] = f"1-{random.randint(2, 40)}" + random.choice(("", "%4"))
        elif kind == "parallel":
            fields["resources"] = {"nodes": random.choice((2, 2, 3))}
        elif kind == "overrun":
            fields["resources"] = {"walltime": 1}
        if self._recent and random.random() < 0.05:
            condition = random.choice(("afterany", "afterok", "afternotok"))
            fields["depend"] = f"{condition}:{random.choice(self._recent).job_id}"
        return self._plan(kind, hold=random.random() < 0.01, **fields)

    def _plan(self, kind, **fields):
        name, rerunnable = f"j{next(self._told.names)}", self._random.choice(("y", "n", ""))
        elements = int(fields.get("array", "1-0")[2:].partition("%")[0])
        submission = Submission(name, self.name, kind, rerunnable, elements, now())
        submission.held = fields.get("hold", False)
        submission.awaits = tuple(fields["depend"].split(":")) if "depend" in fields else None
        self._told.submissions[name] = submission
        options = ["-joe", "-mn"]
        if rerunnable:
            options.append(f"-r{rerunnable}")
        if kind == "saving":
            options += ["-c", "signal=USR1"]
        elif kind == "criu":
            when = self._random.choice(("enabled", "interval=0.02"))
            options += ["-c", f"mechanism=criu,{when}", "-l", "login_shell=never"]
        head = _HEAD.format(user=self.name, **_UNDER_CRIU if kind == "criu" else _PLAIN)
        script = head + _BODIES[kind] + _TAIL
        output = f"/home/{self.name}/$PBS_JOBID"
        return submission, {
            "script": script,
            "name": name,
            "output": output,
            "options": options,
        } | fields

    def _plan_errands(self, submission):
        def later(most_s, verb):
            due = now() + self._random.uniform(0, most_s)
            heappush(self._errands, (due, next(self._order), verb, submission))

        if submission.held:
            later(3, "release")
        if submission.kind in ("saving", "criu"):
            later(3, "cycle")
            later(6, "cycle")
        if self._random.random() < (0.01 if submission.kind == "short" else 0.15):
            later(3, "delete")
        if self._random.random() < 0.005 and self.name != "root":
            later(0, "trespass")

    def _run_errand(self, verb, submission):
        if verb == "delete":
            submission.deleted_at = now()
            self._call("delete", submission.job_id)
        elif verb == "trespass":
            others = [*self._told.submissions.values()][-200:]
            if victim := next(
                (other for other in others if other.user != self.name and other.job_id), None
            ):
                act = self._random.choice(("delete", "hold"))
                if self._call(act, victim.job_id) is None:
                    self._told.trespasses.append(f"{self.name} could {act} {victim.job_id}")
        else:
            if verb == "cycle":
                self._call("hold", submission.job_id)
            submission.released_at = submission.released_at or now()
            self._call("release", submission.job_id)

    def _call(self, verb, argument):
        with self._turn:
            print(json.dumps([verb, argument]), file=self._agent.stdin, flush=True)
            answer = self._agent.stdout.readline()
        assert answer, f"5: {self.name} got no answer to {verb}: {self._agent.stderr.read()[-500:]}"
        return json.loads(answer)

    def _qsub(self, fields):
        words = ["-b600", *fields["options"], "-N", fields["name"], "-o", fields["output"]]
        words += [f"-l{name}={value}" for name, value in fields.get("resources", {}).items()]
        for name, flag in (("array", "-t"), ("depend", "-Wdepend=")):
            words += [f"{flag}{fields[name]}"] if name in fields else []
        if fields["hold"]:
            words.append("-h")
        result = self._login.run("qsub", *words, stdin=fields["script"])
        return {"refused": result.stderr} if result.returncode else result.stdout.strip()


class CriuUser(User):
    """Submits only jobs that CRIU saves, and in step with the other users."""

    _planned = 0

    def _next_plans(self):
        due = 1 + self._told.jobs // _JOBS_PER_CRIU_JOB - self._planned
        self._planned += due
        return [self._plan("criu", hold=False) for _ in range(due)]

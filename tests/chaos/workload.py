"""Users who submit a mix of jobs, hold, release and delete them, and log the server's answers."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tests.chaos.site import now

COUNT_TO = 40
# Each line of a ledger has the event, the job's id, the time, the pid, the host, whether the
# script runs as the job's owner, and any detail.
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
# A job that CRIU saves has its own pids and uptime. So it names itself by a number that no process
# has, and works out the host's uptime from the date, which is not faked for jobs.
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
    "detaching": "setsid sleep 999 & note left $!",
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
_WEIGHTS = {"short": 1000, "long": 12, "detaching": 20, "parallel": 4, "overrun": 2, "saving": 6}
_JOBS_PER_CRIU_JOB = 150


class Dependency(NamedTuple):
    condition: str
    parent_id: str


@dataclass
class Submission:
    """A job or an array that a user has submitted, and what the user did with it afterwards."""

    name: str
    user: str
    kind: str
    rerunnable: str  # "y", "n" or empty.
    elements: int  # This is 0 unless the job is an array.
    asked_at: float
    dependency: Dependency | None = None
    job_id: str | None = None
    refusal: str = ""
    deleted_at: float | None = None  # When the user asked to delete the job.
    released_at: float | None = None  # When a release of the job was first asked for.
    held: bool = False

    def ids(self):
        """Returns the ids of the array's elements, or else the job's one id."""
        if not self.elements:
            return [self.job_id]
        return [self.job_id.replace("[]", f"[{index}]") for index in range(1, self.elements + 1)]


class PlannedJob(NamedTuple):
    submission: Submission
    fields: dict  # The arguments of the job's `JobRequest`.


class Action(NamedTuple):
    """Something that a user will do to a job. Actions sort by their time."""

    due_at: float
    serial: int
    verb: str
    submission: Submission


class SubmissionLog:
    """What all the users have submitted, and how the server answered."""

    def __init__(self):
        self.submissions = {}  # By job name.
        self.permission_breaches = []  # What a user was allowed to do to another user's job.
        self.job_count = 0  # Each element of an array counts as one job.
        self.name_numbers = count()


class User:
    def __init__(self, login, name, log, random):
        self.name = name
        self._login = login
        self._log = log
        self._random = random
        program = Path(__file__).with_name("agent.py").read_text()
        self._agent = login.spawn(sys.executable, "-c", program, stdin=subprocess.PIPE)
        self._agent_lock = threading.Lock()
        self._recent = []  # The latest submissions, on which new jobs may depend.
        self._actions = []  # A heap.
        self._serials = count()

    def work(self, wants_jobs, may_submit, stop):
        """Submits jobs and acts on them, until no more jobs are wanted and no action is left."""
        while not stop.is_set() and (wants_jobs() or self._actions):
            if self._actions and self._actions[0].due_at <= now():
                self._perform(heappop(self._actions))
            elif may_submit() and (plans := self._next_plans()):
                self.submit(plans)
            else:
                stop.wait(0.02)

    def wait_until_ready(self):
        """Waits for the agent to start, which takes seconds on a busy machine."""
        self._call("submit", [])

    def submit_to(self, node):
        """Submits a few short jobs for this node, and returns the ids of those accepted."""
        plans = [self._plan("short", resources={"nodes": node}) for _ in range(3)]
        self.submit(plans)
        return [plan.submission.job_id for plan in plans if plan.submission.job_id]

    def submit(self, plans):
        """Submits one job with qsub, or several through the API."""
        if len(plans) == 1:
            answers = [self._qsub(plans[0].fields)]
        else:
            answers = self._call("submit", [plan.fields for plan in plans])
            if not isinstance(answers, list):  # The whole call was refused.
                answers = [answers] * len(plans)
        for plan, answer in zip(plans, answers, strict=True):
            submission = plan.submission
            if isinstance(answer, dict):
                submission.refusal = answer["refused"]
                continue
            submission.job_id = answer
            self._log.job_count += submission.elements or 1
            self._recent = [*self._recent[-20:], submission]
            self._plan_actions(submission)

    def _next_plans(self):
        return [self._plan_random_job() for _ in range(self._random.randint(1, 20))]

    def _plan_random_job(self):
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
        name = f"j{next(self._log.name_numbers)}"
        rerunnable = self._random.choice(("y", "n", ""))
        elements = 0
        if "array" in fields:
            elements = int(fields["array"].removeprefix("1-").partition("%")[0])
        submission = Submission(name, self.name, kind, rerunnable, elements, now())
        submission.held = fields.get("hold", False)
        if "depend" in fields:
            submission.dependency = Dependency(*fields["depend"].split(":"))
        self._log.submissions[name] = submission
        options = ["-joe", "-mn"]
        if rerunnable:
            options.append(f"-r{rerunnable}")
        if kind == "saving":
            options += ["-c", "signal=USR1"]
        elif kind == "criu":
            when = self._random.choice(("enabled", "interval=0.02"))
            options += ["-c", f"mechanism=criu,{when}", "-l", "login_shell=never"]
        variant = _UNDER_CRIU if kind == "criu" else _PLAIN
        common_fields = {
            "script": _HEAD.format(user=self.name, **variant) + _BODIES[kind] + _TAIL,
            "name": name,
            "output": f"/home/{self.name}/$PBS_JOBID",
            "options": options,
        }
        return PlannedJob(submission, common_fields | fields)

    def _plan_actions(self, submission):
        def later(max_delay_s, verb):
            due_at = now() + self._random.uniform(0, max_delay_s)
            heappush(self._actions, Action(due_at, next(self._serials), verb, submission))

        if submission.held:
            later(3, "release")
        if submission.kind in ("saving", "criu"):
            later(3, "hold_and_release")
            later(6, "hold_and_release")
        if self._random.random() < (0.01 if submission.kind == "short" else 0.15):
            later(3, "delete")
        if self._random.random() < 0.005 and self.name != "root":
            later(0, "try_other_users_job")

    def _perform(self, action):
        submission = action.submission
        if action.verb == "delete":
            submission.deleted_at = now()
            self._call("delete", submission.job_id)
        elif action.verb == "try_other_users_job":
            self._try_other_users_job()
        else:
            if action.verb == "hold_and_release":
                self._call("hold", submission.job_id)
            submission.released_at = submission.released_at or now()
            self._call("release", submission.job_id)

    def _try_other_users_job(self):
        """Tries to delete or hold a recent job of another user, which the server must refuse."""
        for other in list(self._log.submissions.values())[-200:]:
            if other.user != self.name and other.job_id:
                verb = self._random.choice(("delete", "hold"))
                if self._call(verb, other.job_id) is None:
                    self._log.permission_breaches.append(f"{self.name} could {verb} {other.job_id}")
                return

    def _call(self, verb, argument):
        with self._agent_lock:
            print(json.dumps([verb, argument]), file=self._agent.stdin, flush=True)
            answer = self._agent.stdout.readline()
        assert answer, f"5: {self.name} got no answer to {verb}: {self._agent.stderr.read()[-500:]}"
        return json.loads(answer)

    def _qsub(self, fields):
        words = ["-b600", *fields["options"], "-N", fields["name"], "-o", fields["output"]]
        words += [f"-l{name}={value}" for name, value in fields.get("resources", {}).items()]
        for name, flag in (("array", "-t"), ("depend", "-Wdepend=")):
            if name in fields:
                words.append(f"{flag}{fields[name]}")
        if fields["hold"]:
            words.append("-h")
        result = self._login.run("qsub", *words, stdin=fields["script"])
        return {"refused": result.stderr} if result.returncode else result.stdout.strip()


class CriuUser(User):
    """Submits only jobs that CRIU saves, and in step with the other users."""

    _planned_count = 0

    def _next_plans(self):
        due = 1 + self._log.job_count // _JOBS_PER_CRIU_JOB - self._planned_count
        self._planned_count += due
        return [self._plan("criu", hold=False) for _ in range(due)]

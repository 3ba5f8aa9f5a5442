"""diagnose: show the scheduler's priorities, fairshare usage, nodes and blocked jobs."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import TypeVar

from msgspec import json

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common, priority_table, queries
from torsion.commands.maui.formatting import NONE, bare_reason, bracketed, duration, job_label
from torsion.protocol.maui_types import FairsharePolicy, FairshareRow, NodeStatus

COMMAND = Command(
    "diagnose",
    "[NODE...]",
    "Shows the scheduler's view of jobs, fairshare or nodes. Give one of -p, -f, -n and -q.",
    {
        "p": ("", "show each idle job's priority, and the parts of that priority"),
        "f": ("", "show fairshare usage, by window"),
        "n": ("", "show the nodes and the generic resources"),
        "q": ("", "show why each blocked job is blocked"),
        "v": ("", "has no effect, because diagnose always shows everything"),
    },
    {
        "j": "use showq and checkjob",
        "r": "use showres -v",
        **dict.fromkeys("acguQ", "use showconfig"),
        "m": "there are no frames",
        "t": "diagnose -n shows each node's partition",
        "l": "the reason shown is the real one",
    },
)
_FAIRSHARE_HEADINGS = {
    "user": "USER",
    "group": "GROUP",
    "account": "ACCT",
    "qos": "QOS",
    "class": "CLASS",
}
_NO_DATA = "-------"
# A share that is further than this from its fairshare target gets a star.
_TARGET_TOLERANCE_PERCENT = 5

_Row = TypeVar("_Row")


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, names = COMMAND.parse_flags(words)
    report = common.exclusive_flag(COMMAND, flags, "pfnq")
    if not report:
        raise COMMAND.usage_error("give one of -p, -f, -n and -q")
    if names and report != "n":
        raise COMMAND.usage_error(f"unexpected word '{names[0]}'")
    session = Session()
    if report == "p":
        lines = priority_table.lines(session)
    elif report == "f":
        lines = _fairshare_lines(session)
    elif report == "n":
        lines = _node_lines(session, names)
    else:
        lines = _blocked_job_lines(session)
    for line in lines:
        print(line)
    print()
    return 0


def _prefetched(rows: Iterator[_Row]) -> Iterator[_Row]:
    """Fetches the first row at once, so that a refusal comes before the heading is printed."""
    return chain(list(islice(rows, 1)), rows)


def _blocked_job_lines(session: Session) -> Iterator[str]:
    jobs = _prefetched(queries.jobs(session, layout="diagnosis", states="QHW", fold=True))
    yield "Diagnosing blocked jobs (policylevel SOFT  partition ALL)\n"
    for job in jobs:
        if job.blocked and job.diagnosis:
            yield f"job {job_label(job):20} {bare_reason(job.diagnosis)}"


def _fairshare_lines(session: Session) -> Iterator[str]:
    policy_line, *row_lines = queries.status_lines(session, "fairshare")
    policy = json.decode(policy_line, type=FairsharePolicy)
    rows = [json.decode(line, type=FairshareRow) for line in row_lines]
    # The current window has age 0. There is a column for each, up to the oldest that has usage.
    oldest_age = max((age for age, usage in enumerate(policy.windows) if usage), default=0)
    ages = range(oldest_age + 1)
    weights = [f"{policy.decay**age:.4f}" for age in ages]
    used_hours = [f"{policy.windows[age] / 3600:.1f}" for age in ages]
    yield "FairShare Information\n"
    yield (
        f"Depth: {len(policy.windows)} intervals   Interval Length: {duration(policy.window_s)}"
        f"   Decay Rate: {policy.decay:.2f}\n"
    )
    yield f"FS Policy: {policy.name or NONE}"
    yield "System FS Settings:  Target Usage: 0.00    Flags: 0\n"
    yield _fairshare_columns("FSInterval", "%   ", "Target", *map(str, ages))
    yield _fairshare_columns("FSWeight", _NO_DATA, _NO_DATA, *weights)
    yield _fairshare_columns("TotalUsage", "100.00", _NO_DATA, *used_hours)
    for kind, heading in _FAIRSHARE_HEADINGS.items():
        rows_of_kind = [row for row in rows if row.kind == kind]
        if rows_of_kind:
            yield f"\n{heading}\n-------------"
        for row in rows_of_kind:
            yield _credential_line(row, policy, ages)


def _credential_line(row: FairshareRow, policy: FairsharePolicy, ages: range) -> str:
    share = 100 * row.usage / policy.usage if policy.usage else 0
    name = f"{row.name}*" if _misses_target(row, share) else row.name
    target = _NO_DATA if row.target is None else f"{row.target:.2f}"
    window_shares = []
    for age in ages:
        if row.windows and row.windows[age] and policy.windows[age]:
            window_shares.append(f"{100 * row.windows[age] / policy.windows[age]:.2f}")
        else:
            window_shares.append(_NO_DATA)
    return _fairshare_columns(name, f"{share:.2f}", target, *window_shares)


def _misses_target(row: FairshareRow, share: float) -> bool:
    if row.target is None:
        return False
    match row.mode:
        case "":
            return abs(share - row.target) > _TARGET_TOLERANCE_PERCENT
        case "+":  # The target is a floor.
            return share < row.target
        case "^":  # The target is a cap on the usage itself, in seconds.
            return row.usage > row.target
    return share > row.target


def _fairshare_columns(name: str, *cells: str) -> str:
    return f"{name:14}" + "".join(f" {cell:>7}" for cell in cells)


def _node_lines(session: Session, names: list[str]) -> Iterator[str]:
    totals = queries.totals(session)
    nodes = _prefetched(queries.status_rows(session, "nodes", NodeStatus, names=names))
    sums = Counter[str]()
    states = Counter[str]()
    yield f"diagnosing node table ({len(names) or totals.configured_nodes} slots)"
    yield (
        "Name                    State  Procs     Memory         Disk          Swap      Speed"
        f"  Opsys   Arch Par   Load Res {'Classes':30} {'Network':30} {'Features':22}\n"
    )
    for node in nodes:
        amounts = _amounts(node)
        sums.update(amounts)
        states[node.state] += 1
        classes = bracketed([f"{queue}_{node.free_slots}:{node.slots}" for queue in node.queues])
        yield (
            f"{node.name:20} {node.state:>8} {_amount_columns(amounts)} {node.speed:5.2f}"
            f"  linux {NONE} {node.partition[:3]:3} {node.load:6.2f} {len(node.holds):03}"
            f" {classes:30} {'[DEFAULT]':30} {bracketed(node.features):20}"
        )
        if node.why:
            yield f"WARNING:  node '{node.name}' is {node.why}"
    yield f"{'-----':20} {'---':>8} {_amount_columns(sums)}\n"
    active = states["Busy"] + states["Running"] + states["Draining"]
    idle = states["Idle"]
    down = states.total() - active - idle
    yield f"Total Nodes: {states.total()}  (Active: {active}  Idle: {idle}  Down: {down})"
    for name, taken, count in totals.generic:
        yield f"Generic Resource: {name}  (Active: {taken}  Idle: {max(0, count - taken)})"


def _amounts(node: NodeStatus) -> Counter[str]:
    """The figures of a node that the last line of the table adds up."""
    return Counter(
        nodes=1,
        slots=node.slots,
        free_slots=node.free_slots,
        memory_mb=node.memory_bytes >> 20,
        unallocated_mb=(node.memory_bytes >> 20) - (node.taken_bytes >> 20),
        available_mb=node.available_bytes >> 20,
    )


def _amount_columns(amounts: Counter[str]) -> str:
    """The columns Procs, Memory, Disk and Swap, each as FREE:TOTAL."""
    slots = f"{amounts['free_slots']:3}:{amounts['slots']:<3}"
    memory = f"{amounts['unallocated_mb']:6}:{amounts['memory_mb']:<6}"
    disk = f"{amounts['nodes']:6}:{amounts['nodes']:<6}"  # Disks are not tracked, so each has 1.
    swap = f"{amounts['available_mb']:6}:{amounts['memory_mb']:<6}"
    return f"{slots} {memory} {disk} {swap}"

"""diagnose: the scheduler's priorities, fairshare and nodes."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from msgspec import json

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common, priority_table
from torsion.commands.maui.common import NONE, bracketed, duration
from torsion.protocol.maui_types import FairsharePolicy, FairshareRow, NodeStatus

COMMAND = Command(
    "diagnose",
    "[NODE...]",
    "Shows how the scheduler sees things. Give one of -p, -f, -n and -q.",
    {
        "p": ("", "each idle job's priority, and its parts"),
        "f": ("", "fairshare usage, by window"),
        "n": ("", "the nodes, and the counted resources"),
        "q": ("", "why each blocked job is blocked"),
        "v": ("", "leave nothing out, as diagnose always does"),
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
_KINDS = ("user", "group", "account", "qos", "class")
_NO_DATA = "-------"
_MISSED_BY = 5


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    options, names = COMMAND.parse(words)
    if not (topic := common.check_one_of(COMMAND, dict(options), "pfnq")):
        raise COMMAND.usage_error("give one of -p, -f, -n and -q")
    if names and topic != "n":
        raise COMMAND.usage_error(f"unexpected word '{names[0]}'")
    session = Session()
    reports = {"p": priority_table.lines, "f": _fairshare, "q": _blocked}
    for line in _nodes(session, names) if topic == "n" else reports[topic](session):
        print(line)
    print()
    return 0


def _blocked(session: Session) -> Iterator[str]:
    jobs = common.jobs(session, "diagnosis", states="QHW", fold=True)
    first = list(islice(jobs, 1))  # A refusal must come before the heading.
    yield "Diagnosing blocked jobs (policylevel SOFT  partition ALL)\n"
    for job in chain(first, jobs):
        if job.blocked and job.diagnosis:
            yield f"job {common.label(job):20} {job.diagnosis.reason.removeprefix('Not Running: ')}"


def _fairshare(session: Session) -> Iterator[str]:
    first, *lines = common.survey_lines(session, "fairshare")
    policy = json.decode(first, type=FairsharePolicy)
    rows = [json.decode(line, type=FairshareRow) for line in lines]
    ages = range(max((age for age, usage in enumerate(policy.windows) if usage), default=0) + 1)
    yield "FairShare Information\n"
    yield (
        f"Depth: {len(policy.windows)} intervals   Interval Length: {duration(policy.window_s)}"
        f"   Decay Rate: {policy.decay:.2f}\n"
    )
    yield f"FS Policy: {policy.name or NONE}"
    yield "System FS Settings:  Target Usage: 0.00    Flags: 0\n"
    yield _columns("FSInterval", "%   ", "Target", *map(str, ages))
    yield _columns("FSWeight", _NO_DATA, _NO_DATA, *(f"{policy.decay**age:.4f}" for age in ages))
    yield _columns(
        "TotalUsage", "100.00", _NO_DATA, *(f"{policy.windows[age] / 3600:.1f}" for age in ages)
    )
    for kind in _KINDS:
        if own := [row for row in rows if row.kind == kind]:
            yield f"\n{'ACCT' if kind == 'account' else kind.upper()}\n-------------"
        for row in own:
            share = 100 * row.usage / policy.usage if policy.usage else 0
            by_window = (
                f"{100 * row.windows[age] / policy.windows[age]:.2f}"
                if row.windows and row.windows[age] and policy.windows[age]
                else _NO_DATA
                for age in ages
            )
            target = _NO_DATA if row.target is None else f"{row.target:.2f}"
            yield _columns(row.name + "*" * _misses(row, share), f"{share:.2f}", target, *by_window)


def _misses(row: FairshareRow, share: float) -> bool:
    if row.target is None:
        return False
    over = (row.usage if row.mode == "^" else share) - row.target
    return over < 0 if row.mode == "+" else over > 0 if row.mode else abs(over) > _MISSED_BY


def _columns(name: str, *cells: str) -> str:
    return f"{name:14}" + "".join(f" {cell:>7}" for cell in cells)


def _nodes(session: Session, names: list[str]) -> Iterator[str]:
    totals = common.totals(session)
    nodes = common.survey_rows(session, "nodes", NodeStatus, names=names)
    first = list(islice(nodes, 1))  # A refusal must come before the heading.
    sums, states = Counter[str](), Counter[str]()
    yield f"diagnosing node table ({len(names) or totals.configured_nodes} slots)"
    yield (
        "Name                    State  Procs     Memory         Disk          Swap      Speed"
        f"  Opsys   Arch Par   Load Res {'Classes':30} {'Network':30} {'Features':22}\n"
    )
    for node in chain(first, nodes):
        amounts = _amounts(node)
        sums.update(amounts)
        states[node.state] += 1
        classes = bracketed([f"{queue}_{node.free_slots}:{node.slots}" for queue in node.queues])
        yield (
            f"{node.name:20} {node.state:>8} {_amount_columns(amounts)} {node.speed:5.2f}"
            f"  linux {NONE} {node.partition[:3]:3} {node.load:6.2f} {len(node.holds):03}"
            f" {classes:30} {'[DEFAULT]':30} {bracketed(node.features):20}"
        )
        yield from [f"WARNING:  node '{node.name}' is {node.why}"] * bool(node.why)
    yield f"{'-----':20} {'---':>8} {_amount_columns(sums)}\n"
    active, idle = states["Busy"] + states["Running"] + states["Draining"], states["Idle"]
    down = states.total() - active - idle
    yield f"Total Nodes: {states.total()}  (Active: {active}  Idle: {idle}  Down: {down})"
    for name, taken, count in totals.counted:
        yield f"Counted Resource: {name}  (Active: {taken}  Idle: {max(0, count - taken)})"


def _amounts(node: NodeStatus) -> Counter[str]:
    return Counter(
        nodes=1,
        slots=node.slots,
        free_slots=node.free_slots,
        megabytes=node.memory_bytes >> 20,
        unclaimed=(node.memory_bytes >> 20) - (node.taken_bytes >> 20),
        available=node.available_bytes >> 20,
    )


def _amount_columns(amounts: Counter[str]) -> str:
    pairs = (("unclaimed", "megabytes"), ("nodes", "nodes"), ("available", "megabytes"))
    shares = " ".join(f"{amounts[part]:6}:{amounts[whole]:<6}" for part, whole in pairs)
    return f"{amounts['free_slots']:3}:{amounts['slots']:<3} {shares}"

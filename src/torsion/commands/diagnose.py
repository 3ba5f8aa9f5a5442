"""diagnose: the scheduler's priorities, fairshare and nodes."""

from collections.abc import Iterator

from msgspec import json

from torsion.client.thin import Session
from torsion.commands import maui, priority_report
from torsion.commands.command import Command
from torsion.commands.maui import NONE, bracketed, duration
from torsion.wire.schedule import FairsharePolicy, FairshareRow, NodeStatus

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
    maui.run(COMMAND, main)


def main(words: list[str]) -> int:
    options, names = COMMAND.parse(words)
    if not (topic := maui.check_one_of(COMMAND, dict(options), "pfnq")):
        raise COMMAND.usage_error("give one of -p, -f, -n and -q")
    if names and topic != "n":
        raise COMMAND.usage_error(f"unexpected word '{names[0]}'")
    session = Session()
    reports = {"p": priority_report.lines, "f": _fairshare, "q": _blocked}
    print(
        "\n".join(_nodes(session, names) if topic == "n" else reports[topic](session)), end="\n\n"
    )
    return 0


def _blocked(session: Session) -> Iterator[str]:
    yield "Diagnosing blocked jobs (policylevel SOFT  partition ALL)\n"
    for job in maui.jobs(session, "diagnosis", states="QHW"):
        if job.blocked and job.diagnosis:
            yield f"job {job.name:20} {job.diagnosis.reason.removeprefix('Not Running: ')}"


def _fairshare(session: Session) -> Iterator[str]:
    first, *lines = maui.survey_lines(session, "fairshare")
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
    nodes = maui.survey(session, "nodes", NodeStatus, names=names)

    def amounts(some: list[NodeStatus]) -> str:
        free, slots = sum(it.free_slots for it in some), sum(it.slots for it in some)
        megabytes = sum(it.memory_bytes >> 20 for it in some)
        unclaimed = megabytes - sum(it.taken_bytes >> 20 for it in some)
        available = sum(it.available_bytes >> 20 for it in some)
        pairs = ((unclaimed, megabytes), (len(some), len(some)), (available, megabytes))
        return f"{free:3}:{slots:<3} " + " ".join(f"{part:6}:{whole:<6}" for part, whole in pairs)

    yield f"diagnosing node table ({len(nodes)} slots)"
    yield (
        "Name                    State  Procs     Memory         Disk          Swap      Speed"
        f"  Opsys   Arch Par   Load Res {'Classes':30} {'Network':30} {'Features':22}\n"
    )
    for node in nodes:
        classes = bracketed([f"{queue}_{node.free_slots}:{node.slots}" for queue in node.queues])
        yield (
            f"{node.name:20} {node.state:>8} {amounts([node])} {node.speed:5.2f}  linux {NONE}"
            f" {node.partition[:3]:3} {node.load:6.2f} {len(node.holds):03} {classes:30}"
            f" {'[DEFAULT]':30} {bracketed(node.features):20}"
        )
        yield from [f"WARNING:  node '{node.name}' is {node.why}"] * bool(node.why)
    yield f"{'-----':20} {'---':>8} {amounts(nodes)}\n"
    states = [node.state for node in nodes]
    active, idle = sum(it in ("Busy", "Running", "Draining") for it in states), states.count("Idle")
    down = len(nodes) - active - idle
    yield f"Total Nodes: {len(nodes)}  (Active: {active}  Idle: {idle}  Down: {down})"
    for name, taken, count in maui.totals(session).counted:
        yield f"Counted Resource: {name}  (Active: {taken}  Idle: {max(0, count - taken)})"

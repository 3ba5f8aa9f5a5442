"""The listings of queues and of the server: `qstat -q`, `-Q` and `-B`."""

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.pbs.formats import qstat_xml_json
from torsion.commands.pbs.formats.qstat_alternate import size_in_chosen_unit
from torsion.commands.pbs.formats.qstat_default import attribute_line
from torsion.pbs import errors
from torsion.pbs.ids import parse_destination
from torsion.pbs.units import parse_size

# The attributes of some queues, or of the server, by the queue's or the server's name.
_Objects = dict[str, dict[str, str]]
# The job states, in the order of their columns. "Complete" comes later.
_UNFINISHED_STATES = ("Queued", "Running", "Held", "Waiting", "Transit", "Exiting")


def show(command: Command, flags: dict[str, str], targets: list[str]) -> int:
    """Prints the listing that the flags ask for, and returns the exit code."""
    session = Session()
    if "B" in flags:
        kind = "Server"
        code = 0
        objects = _fetch(session, "server", [name.removeprefix("@") for name in targets], [])
        (server,) = objects
    else:
        kind = "Queue"
        # Asking for one attribute spares the server from counting the jobs.
        (server,) = _fetch(session, "server", [], ["scheduling"])
        objects, code = _fetch_queues(command, session, server, targets)

    if "F" in flags:
        _print_json(server, kind, objects)
    elif "f" in flags:
        _print_attributes(kind, objects, wrap=not flags.keys() & {"1", "w"})
    elif "B" in flags:
        _print_server_counts(server, objects[server])
    elif objects and "Q" in flags:
        _print_queue_counts(objects)
    elif objects:
        _print_queue_limits(server, objects, flags)
    return code


def _fetch(session: Session, kind: str, names: list[str], attributes: list[str]) -> _Objects:
    reply = session.ask(
        {"type": "describe", "kind": kind, "names": names, "attributes": attributes}
    )
    return {described["name"]: dict(described["attributes"]) for described in reply["objects"]}


def _fetch_queues(
    command: Command, session: Session, server: str, targets: list[str]
) -> tuple[_Objects, int]:
    """Returns the queues that the targets name, and an exit code. It reports each bad target."""
    # One request fetches all the queues, because the server counts all the jobs for each request.
    all_queues = _fetch(session, "queue", [], [])
    chosen: _Objects = {}
    code = 0
    for target in targets or [""]:
        try:
            name = parse_destination(target, server)
            if name and name not in all_queues:
                raise errors.refusal(errors.UNKNOWN_QUEUE)
        except errors.PbsError as error:
            code = error.code
            command.say(f"{error.text} MSG=cannot locate queue {target} ")
        else:
            chosen |= {name: all_queues[name]} if name else all_queues
    return chosen, code


def _print_json(server: str, kind: str, objects: _Objects) -> None:
    members = ",".join(
        qstat_xml_json.json_member(name, attributes.items()) for name, attributes in objects.items()
    )
    print(qstat_xml_json.json_start(server, kind) + members + qstat_xml_json.JSON_END, end="")


def _print_attributes(kind: str, objects: _Objects, *, wrap: bool) -> None:
    for name, attributes in objects.items():
        lines = "".join(attribute_line(key, value, wrap) for key, value in attributes.items())
        print(f"{kind}: {name}\n{lines}")


def _print_server_counts(name: str, server: dict[str, str]) -> None:
    print("Server             Max   Tot   Que   Run   Hld   Wat   Trn   Ext   Com Status    ")
    print("----------------   ---   ---   ---   ---   ---   ---   ---   ---   --- ----------")
    counts = map(_job_counts(server).get, (*_UNFINISHED_STATES, "Complete"))
    cells = _columns(server.get("max_running", 0), server["total_jobs"], *counts)
    print(f"{name:16.16}{cells} {server['server_state']:10}")


def _print_queue_counts(queues: _Objects) -> None:
    print("Queue              Max    Tot   Ena   Str   Que   Run   Hld   Wat   Trn   Ext T   Cpt")
    print("----------------   ---   ----    --    --   ---   ---   ---   ---   ---   --- -   ---")
    for name, queue in queues.items():
        counts = _job_counts(queue)
        enabled = "yes" if queue.get("enabled") == "True" else "no"
        started = "yes" if queue.get("started") == "True" else "no"
        print(
            f"{name:16}{_columns(queue.get('max_running', 0))} {queue['total_jobs']:>6}"
            f"{_columns(enabled, started, *map(counts.get, _UNFINISHED_STATES))}"
            f" {queue['queue_type'][0]}{_columns(counts['Complete'])}"
        )


def _print_queue_limits(server: str, queues: _Objects, flags: dict[str, str]) -> None:
    print(f"\nserver: {server}\n")
    print("Queue            Memory CPU Time Walltime Node  Run Que Lm  State")
    print("---------------- ------ -------- -------- ----  --- --- --  -----")
    total_running = 0
    total_waiting = 0
    for name, queue in queues.items():
        counts = _job_counts(queue)
        running = counts["Running"] + counts["Exiting"]
        waiting = counts["Queued"] + counts["Held"] + counts["Waiting"]
        total_running += running
        total_waiting += waiting
        memory = queue.get("resources_max.mem")
        if memory:
            memory = size_in_chosen_unit(parse_size(memory), flags) or memory
        cpu_time = queue.get("resources_max.cput") or "--   "
        walltime = queue.get("resources_max.walltime") or "--   "
        nodes = queue.get("resources_max.nodect") or "--"
        enabled = "E" if queue.get("enabled") == "True" else "D"
        started = "R" if queue.get("started") == "True" else "S"
        print(
            f"{name:16} {memory or '--  ':>6} {cpu_time:>8} {walltime:>8} {nodes:>4}"
            f"  {running:3} {waiting:3} {queue.get('max_running', '--'):>2}   {enabled} {started}"
        )
    print(f"{'':47}----- -----\n{'':47}{total_running:5} {total_waiting:5}")


def _job_counts(attributes: dict[str, str]) -> dict[str, int]:
    """Parses `state_count`, which is such as `Queued:3 Running:1`."""
    pairs = (word.partition(":") for word in attributes["state_count"].split())
    return {state: int(count) for state, _, count in pairs}


def _columns(*cells: object) -> str:
    return "".join(f" {cell:>5}" for cell in cells)

"""`qstat -q`, `-Q` and `-B`."""

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.pbs.formats import qstat_xml_json
from torsion.commands.pbs.formats.qstat_alternate import size_text
from torsion.commands.pbs.formats.qstat_default import attribute_line
from torsion.pbs import errors
from torsion.pbs.ids import parse_destination
from torsion.pbs.units import parse_size

_Described = dict[str, dict[str, str]]
_COUNTED = ("Queued", "Running", "Held", "Waiting", "Transit", "Exiting")


def show(command: Command, flags: dict[str, str], targets: list[str]) -> int:
    session, code = Session(), 0
    if "B" in flags:
        described = _describe(session, "server", [name.removeprefix("@") for name in targets])
        (server,) = described
    else:
        # Asking for one setting spares the server from counting the jobs.
        (server,) = _describe(session, "server", [], attributes=["scheduling"])
        # One request, however many queues are named, because each request counts all the jobs.
        queues, described = _describe(session, "queue", []), {}
        for target in targets or [""]:
            try:
                described |= _chosen(queues, parse_destination(target, server))
            except errors.PbsError as error:
                code = error.code
                command.say(f"{error.text} MSG=cannot locate queue {target} ")
    kind = "Server" if "B" in flags else "Queue"
    if "F" in flags:
        members = (qstat_xml_json.json_member(name, it.items()) for name, it in described.items())
        print(
            qstat_xml_json.json_start(server, kind),
            ",".join(members),
            sep="",
            end=qstat_xml_json.JSON_END,
        )
    elif "f" in flags:
        for name, attributes in described.items():
            wrap = not flags.keys() & {"1", "w"}
            lines = (attribute_line(*pair, wrap) for pair in attributes.items())
            print(f"{kind}: {name}\n{''.join(lines)}")
    elif "B" in flags:
        _show_server(server, described[server])
    elif described and "Q" in flags:
        _show_queues(described)
    elif described:
        _show_limits(server, described, flags)
    return code


def _chosen(queues: _Described, name: str) -> _Described:
    """An empty name stands for all."""
    if name and name not in queues:
        raise errors.refusal(errors.UNKNOWN_QUEUE)
    return {name: queues[name]} if name else queues


def _describe(session: Session, kind: str, names: list[str], **fields: object) -> _Described:
    reply = session.ask({"type": "describe", "kind": kind, "names": names, **fields})
    return {each["name"]: dict(each["attributes"]) for each in reply["objects"]}


def _counts(attributes: dict[str, str]) -> dict[str, int]:
    pairs = (word.partition(":") for word in attributes["state_count"].split())
    return {state: int(count) for state, _, count in pairs}


def _columns(*cells: object) -> str:
    return "".join(f" {cell:>5}" for cell in cells)


def _show_server(name: str, server: dict[str, str]) -> None:
    print("Server             Max   Tot   Que   Run   Hld   Wat   Trn   Ext   Com Status    ")
    print("----------------   ---   ---   ---   ---   ---   ---   ---   ---   --- ----------")
    counts = map(_counts(server).get, (*_COUNTED, "Complete"))
    cells = _columns(server.get("max_running", 0), server["total_jobs"], *counts)
    print(f"{name:16.16}{cells} {server['server_state']:10}")


def _show_queues(queues: _Described) -> None:
    print("Queue              Max    Tot   Ena   Str   Que   Run   Hld   Wat   Trn   Ext T   Cpt")
    print("----------------   ---   ----    --    --   ---   ---   ---   ---   ---   --- -   ---")
    for name, queue in queues.items():
        counts = _counts(queue)
        switches = ("yes" if queue.get(it) == "True" else "no" for it in ("enabled", "started"))
        print(
            f"{name:16}{_columns(queue.get('max_running', 0))} {queue['total_jobs']:>6}"
            f"{_columns(*switches, *map(counts.get, _COUNTED))}"
            f" {queue['queue_type'][0]}{_columns(counts['Complete'])}"
        )


def _show_limits(server: str, queues: _Described, flags: dict[str, str]) -> None:
    print(f"\nserver: {server}\n")
    print("Queue            Memory CPU Time Walltime Node  Run Que Lm  State")
    print("---------------- ------ -------- -------- ----  --- --- --  -----")
    all_running = all_waiting = 0
    for name, queue in queues.items():
        counts = _counts(queue)
        running = counts["Running"] + counts["Exiting"]
        waiting = counts["Queued"] + counts["Held"] + counts["Waiting"]
        all_running, all_waiting = all_running + running, all_waiting + waiting
        memory, cpu_time, walltime, nodes = (
            queue.get(f"resources_max.{it}") for it in ("mem", "cput", "walltime", "nodect")
        )
        memory = memory and (size_text(parse_size(memory), flags) or memory)
        print(
            f"{name:16} {memory or '--  ':>6} {cpu_time or '--   ':>8} {walltime or '--   ':>8}"
            f" {nodes or '--':>4}  {running:3} {waiting:3} {queue.get('max_running', '--'):>2}"
            f"   {'E' if queue.get('enabled') == 'True' else 'D'}"
            f" {'R' if queue.get('started') == 'True' else 'S'}"
        )
    print(f"{'':47}----- -----\n{'':47}{all_running:5} {all_waiting:5}")

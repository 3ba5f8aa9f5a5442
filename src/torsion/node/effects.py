"""The effects that the node's state machine returns, and that `main` performs."""

from msgspec import Struct

from torsion.model.run import RunEnd, RunId
from torsion.protocol.node_messages import Deliver, ForShepherd, FromNode, Purge, Start


class DropConnection(Struct):
    """Close the connection to the server. The node then connects again."""

    why: str
    refused: bool = False  # The server has refused this host.


class TryStandbys(Struct):
    """Check whether a standby has become the leader, because the server's answer is overdue."""


class StopRun(Struct):
    """Have the shepherd end the run."""

    run: RunId
    exit_status: int
    note: str
    kill_delay_s: int
    requeues: bool = False


class KillRun(Struct):
    """Kill the shepherd and all of the run's processes.

    The run ends as its journal says. `end` applies only if the journal does not say.
    """

    run: RunId
    end: RunEnd


class DiscardRun(Struct):
    """Remove the run's journal, because the server has committed the run's end."""

    run: RunId


# An order from the server as an effect means "carry it out", and a FromNode means "send it".
Effect = (
    FromNode
    | Start
    | ForShepherd
    | Purge
    | Deliver
    | DropConnection
    | TryStandbys
    | StopRun
    | KillRun
    | DiscardRun
)

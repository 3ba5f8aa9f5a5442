"""What the server and a node say on the node's one control connection.

The node opens with Hello, and says no more until Welcome. Any other message may be lost, late or
repeated, because each Report gives the node's whole state and the server answers the difference.
"""

from msgspec import Struct

from torsion.model.job import Body
from torsion.model.run import Allotment, RunEnd, RunId, Usage
from torsion.model.settings import Hardware, LoginShell


class Message(Struct, tag=str.lower, array_like=True):
    pass


class Hello(Message):
    version: int
    name: str
    boot: str
    pid: int
    hardware: Hardware


class RunStatus(Struct, array_like=True):
    run: RunId
    session: int = 0  # 0 until the run is known to have begun.
    stopping: bool = False
    usage: Usage | None = None
    end: RunEnd | None = None


class Load(Struct, frozen=True, array_like=True):
    average: float = 0.0
    available_bytes: int = 0


class Report(Message):
    """Every run that the node has. One that is absent, and was ordered by `serial`, never began."""

    serial: int
    boot_clock: float
    load: Load
    runs: list[RunStatus]


class Update(Message):
    status: RunStatus


FromNode = Hello | Report | Update


class Order(Message):
    """Numbered on each connection. A node drops one that is not above all that it has seen."""

    serial: int


class Welcome(Order):
    report_every_s: float
    silent_after_s: float


class Refuse(Order):
    cause: str


class Ping(Order):
    pass


class Start(Order):
    run: RunId
    boot: str
    expires_at: float  # On the node's boot clock.
    server: str
    element: int | None
    queue: str
    allotments: tuple[Allotment, ...]
    walltime_s: int
    kill_delay_s: int
    login_shell: LoginShell
    start_count: int
    # None where it is that of the connection's last Start, as for most of an array.
    body: Body | None = None


class Stop(Order):
    run: RunId
    kill_delay_s: int


class Forget(Order):
    """These runs' ends are committed."""

    runs: list[RunId]


ToNode = Welcome | Refuse | Ping | Start | Stop | Forget

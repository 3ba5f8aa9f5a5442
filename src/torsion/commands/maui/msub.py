"""msub: Moab's qsub. Everything that it does differently from qsub is decided here."""

from torsion.client.submit.read_qsub_options import QSUB, UNSUPPORTED, QsubVariant
from torsion.commands.common.command import Command
from torsion.commands.pbs import qsub
from torsion.pbs.qsub_option_table import Option

_OWN_FLAGS = {
    "d": QSUB.flags["d"].with_help("start the job in DIR"),
    "t": QSUB.flags["t"].with_help("an array, such as [1-100] or NAME[1-100]%10"),
    "E": Option(
        "moab_variables",
        "E",
        help="give the job the MOAB_ variables, as it has anyway",
        parser="switch",
        sent_as="from_msub",
    ),
}
MSUB = QsubVariant(
    QSUB.flags | _OWN_FLAGS, prefixes=("#MSUB", "#PBS"), implied=(("d", "."), ("E", ""))
)
COMMAND = Command(
    "msub",
    qsub.COMMAND.operands,
    "Submits a job script as qsub does, but reads #MSUB lines as well as #PBS,\n"
    "and starts the job in the current directory.",
    MSUB.getopt,
    UNSUPPORTED,
)


def run() -> None:
    COMMAND.run(lambda words: qsub.main(COMMAND, MSUB, words))

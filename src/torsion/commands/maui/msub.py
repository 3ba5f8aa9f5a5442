"""msub: Moab's qsub."""

from torsion.client.submit.submit_options import OPTIONS, UNSUPPORTED
from torsion.commands.common.command import Command
from torsion.commands.pbs import qsub

COMMAND = Command(
    "msub",
    qsub.COMMAND.operands,
    "Submits a job script as qsub does, but reads #MSUB lines as well as #PBS,\n"
    "and starts the job in the current directory.",
    OPTIONS
    | {
        "d": ("DIR", "start the job in DIR"),
        "E": ("", "give the job the MOAB_ variables, as it has anyway"),
        "t": ("INDICES", "an array, such as [1-100] or NAME[1-100]%10"),
    },
    UNSUPPORTED,
)


def run() -> None:
    COMMAND.run(lambda words: qsub.main(COMMAND, words, ("#MSUB", "#PBS")))

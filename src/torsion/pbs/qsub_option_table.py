"""The table of job options: how each is written, which commands take it, and when it may change.

The parsing and help of qsub, msub and qalter, `#PBS` lines, the Python and REST requests, the
options that a submit filter sees, and the server's check of what may change all come from here.

To add an option whose value is stored as it is given, add a row here, and a field of the same name
to `PlainOptions` and `JobSpec` in `torsion.model.job`. qsub imports this module, so it must import
nothing slow.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.pbs.getopt import Options

QSUB, QALTER, API = "qsub", "qalter", "api"
_EVERYWHERE = (QSUB, QALTER, API)
_ON_SUBMISSION = (QSUB, API)
_QSUB_ALONE = (QSUB,)
_QALTER_ALONE = (QALTER,)


class Option:
    """One row of the table."""

    def __init__(
        self,
        # The field of the typed request that it sets. Errors name the option by this.
        field: str,
        # Its flag's letter, and the placeholder for the flag's value. A switch has no placeholder.
        letter: str = "",
        placeholder: str = "",
        help: str = "",
        *,
        # The value is read by the method `read_PARSER` of `OptionReader` or of a subclass.
        parser: str,
        # Its name in `-W NAME=VALUE`, and whether that value may contain commas.
        w_name: str = "",
        has_commas: bool = False,
        # Its name in messages and in the job's history, if that is not `field`.
        attribute: str = "",
        # Its key in the `submit` and `alter` messages, if that is not `field`.
        sent_as: str = "",
        # The command acts on it, and does not send it to the server.
        local: bool = False,
        # The field of the Python API's `JobRequest` that stands for this flag.
        api_field: str = "",
        commands: tuple[str, ...] = _EVERYWHERE,
        # It may be changed while the job runs, or for single elements of an array.
        while_running: bool = False,
        per_element: bool = False,
        # It can make the job run other code, so not even a manager may change it for the owner.
        owner_only: bool = False,
        # When a job is changed, the submit filter sees the job's stored value as this option.
        shown_to_filter: bool = True,
        # It decides what the job gets or who pays, so a change that the filter rewrites is refused.
        enforced_by_filter: bool = False,
    ) -> None:
        self.field = field
        self.letter = letter
        self.placeholder = placeholder
        self.help = help
        self.parser = parser
        self.w_name = w_name
        self.has_commas = has_commas
        self.attribute = attribute or field
        self.sent_as = sent_as or field
        self.local = local
        self.api_field = api_field
        self.commands = commands
        self.while_running = while_running
        self.per_element = per_element
        self.owner_only = owner_only
        self.shown_to_filter = shown_to_filter
        self.enforced_by_filter = enforced_by_filter

    @property
    def flag(self) -> str:
        """The letter by which errors call it."""
        return self.letter or "W"

    def with_help(self, text: str) -> Option:
        copy = Option(self.field, parser=self.parser)
        vars(copy).update(vars(self), help=text)
        return copy


# A submit filter gets the options in this order. Help sorts them by letter.
OPTIONS = (
    Option(
        "name",
        "N",
        "NAME",
        "the job's name",
        parser="literal",
        w_name="Job_Name",
        attribute="Job_Name",
        while_running=True,
    ),
    Option(
        "queue",
        "q",
        "QUEUE",
        "the queue",
        parser="text",
        sent_as="destination",
        api_field="queue",
        enforced_by_filter=True,
        commands=_ON_SUBMISSION,
    ),
    # Of the resources, only the walltime may change while a job runs.
    Option(
        "resources",
        "l",
        "RESOURCES",
        "such as nodes=2:ppn=8:gpus=1, procs=N, walltime=HH:MM:SS and mem=SIZE",
        parser="resources",
        attribute="Resource_List",
        enforced_by_filter=True,
    ),
    Option(
        "account",
        "A",
        "ACCOUNT",
        "the account to record the job under",
        parser="literal",
        w_name="Account_Name",
        attribute="Account_Name",
        api_field="account",
        enforced_by_filter=True,
    ),
    Option(
        "project",
        "P",
        "PROJECT",
        "the project to record the job under",
        parser="literal",
        enforced_by_filter=True,
    ),
    Option(
        "array",
        "t",
        "INDICES",
        "an array, such as 1-100, 1,3,5-9 or 1-100%10 (ten at a time)",
        parser="array",
        w_name="job_array_request",
        api_field="array",
        commands=_ON_SUBMISSION,
    ),
    Option(
        "job_type",
        "T",
        "TYPE",
        "use the site's prologue.TYPE and epilogue.TYPE",
        parser="text",
        commands=_ON_SUBMISSION,
    ),
    Option(
        "priority",
        "p",
        "PRIORITY",
        "from -1024 to 1023: its turn among your own jobs",
        parser="priority",
        w_name="Priority",
        attribute="Priority",
        enforced_by_filter=True,
        while_running=True,
    ),
    Option(
        "kill_delay_s",
        "K",
        "SECONDS",
        "the time from TERM to KILL, instead of kill_delay",
        parser="whole_number",
        w_name="user_kill_delay",
        attribute="kill_delay",
        sent_as="kill_delay",
        while_running=True,
    ),
    Option(
        "rerunnable",
        "r",
        "y|n",
        "whether the job may be run again if its node is lost",
        parser="yes_or_no",
        w_name="Rerunable",
        attribute="Rerunable",
        while_running=True,
    ),
    Option(
        "checkpoint",
        "c",
        "CHECKPOINT",
        "none, enabled, shutdown, periodic, interval=MIN, depth=N, dir=, signal=",
        parser="literal",
        w_name="Checkpoint",
        has_commas=True,
        attribute="Checkpoint",
        while_running=True,
    ),
    Option(
        "join",
        "j",
        "oe|eo|n",
        "join the streams in the output (oe) or the error (eo) file",
        parser="join",
        w_name="Join_Path",
        attribute="Join_Path",
    ),
    Option(
        "keep",
        "k",
        "STREAMS",
        "write output (o) or error (e) in your home directory, unless -o or -e is given",
        parser="keep",
        w_name="Keep_Files",
        attribute="Keep_Files",
    ),
    Option(
        "mail_points",
        "m",
        "EVENTS",
        "mail on abort (a), begin (b), end (e) or failure (f); j: each element; n",
        parser="mail_points",
        w_name="Mail_Points",
        attribute="Mail_Points",
        while_running=True,
    ),
    Option(
        "mail_users",
        "M",
        "ADDRESSES",
        "who gets the mail, instead of you",
        parser="addresses",
        w_name="Mail_Users",
        has_commas=True,
        attribute="Mail_Users",
        while_running=True,
    ),
    Option(
        "output_path",
        "o",
        "PATH",
        "the file or directory for standard output",
        parser="path",
        w_name="Output_Path",
        attribute="Output_Path",
        api_field="output",
    ),
    Option(
        "error_path",
        "e",
        "PATH",
        "the file or directory for standard error",
        parser="path",
        w_name="Error_Path",
        attribute="Error_Path",
        api_field="error",
    ),
    Option(
        "start_dir",
        "d",
        "DIR",
        "start the job in DIR, not in your home directory",
        parser="path",
        api_field="work_dir",
        commands=_ON_SUBMISSION,
    ),
    Option(
        "shell",
        "S",
        "SHELL",
        "the login shell, which also runs a script that has no #! line",
        parser="shell",
        w_name="Shell_Path_List",
        attribute="Shell_Path_List",
        owner_only=True,
    ),
    Option(
        "group",
        parser="plain_text",
        w_name="group_list",
        has_commas=True,
        attribute="group_list",
        sent_as="group_list",
    ),
    Option("extensions", parser="extensions", w_name="x", has_commas=True, attribute="x"),
    Option("umask", parser="umask", w_name="umask"),
    Option(
        "stage_in",
        parser="staged_files",
        w_name="stagein",
        has_commas=True,
        attribute="stagein",
        owner_only=True,
    ),
    Option(
        "stage_out",
        parser="staged_files",
        w_name="stageout",
        has_commas=True,
        attribute="stageout",
        owner_only=True,
    ),
    Option(
        "exclusive",
        "n",
        help="share the job's nodes with no other job",
        parser="switch",
        w_name="node_exclusive",
        attribute="node_exclusive",
        enforced_by_filter=True,
    ),
    # qalter has no -f, but it takes the -W name.
    Option(
        "fault_tolerant",
        "f",
        help="go on if a node other than the first is lost",
        parser="switch",
        commands=_ON_SUBMISSION,
        while_running=True,
    ),
    Option("fault_tolerant", parser="switch", w_name="fault_tolerant"),
    Option(
        "interactive",
        "I",
        help="run interactively: a shell on the node, joined to this terminal",
        parser="switch",
        w_name="interactive",
        commands=_QSUB_ALONE,
    ),
    Option(
        "not_before",
        "a",
        "TIME",
        "start no sooner than [[[[CC]YY]MM]DD]hhmm[.SS]",
        parser="moment",
        attribute="Execution_Time",
        shown_to_filter=False,
    ),
    Option(
        "user_list",
        "u",
        "USER",
        "the user to run as, who must be the owner",
        parser="literal",
        w_name="User_List",
        shown_to_filter=False,
    ),
    Option(
        "work_dir",
        "w",
        "DIR",
        "set PBS_O_WORKDIR, where output goes by default",
        parser="path",
        w_name="init_work_dir",
        commands=_ON_SUBMISSION,
        shown_to_filter=False,
    ),
    Option(
        "arguments",
        "F",
        "ARGUMENTS",
        "arguments for the script",
        parser="arguments",
        w_name="job_arguments",
        commands=_ON_SUBMISSION,
        shown_to_filter=False,
    ),
    Option(
        "forwards_x11",
        "X",
        help="with -I, forward X11 to your display",
        parser="switch",
        commands=_QSUB_ALONE,
        shown_to_filter=False,
    ),
    Option(
        "variables",
        "v",
        "VARIABLES",
        "pass NAME=VALUE, or NAME from your environment",
        parser="variables",
        attribute="Variable_List",
        owner_only=True,
    ),
    Option(
        "environment",
        "V",
        help="pass your whole environment",
        parser="environment",
        sent_as="exported",
        commands=_ON_SUBMISSION,
    ),
    Option(
        "dependencies",
        parser="dependencies",
        w_name="depend",
        has_commas=True,
        attribute="depend",
        sent_as="depend",
    ),
    Option("held", "h", help="hold the job until qrls", parser="switch", commands=_ON_SUBMISSION),
    # These are other ways to write the options above.
    Option("exclusive", "E", help="the same as -n", parser="switch", commands=_ON_SUBMISSION),
    Option("array", "J", "INDICES", "the same as -t", parser="array", commands=_ON_SUBMISSION),
    Option(
        "tasks",
        "L",
        "TASKS",
        "such as tasks=2:lprocs=4:memory=1gb",
        parser="tasks",
        local=True,
        commands=_ON_SUBMISSION,
    ),
    Option(
        "attributes",
        "W",
        "ATTRIBUTES",
        "depend=, group_list=, umask=, stagein=, stageout=, x= and block=true",
        parser="attributes",
        local=True,
        commands=_ON_SUBMISSION,
    ),
    # These say what qsub itself does.
    Option(
        "patience_s",
        "b",
        "SECONDS",
        "how long to go on trying to reach the server",
        parser="whole_number",
        local=True,
        commands=_QSUB_ALONE,
    ),
    Option(
        "prefix",
        "C",
        "PREFIX",
        "what marks a directive, instead of #PBS",
        parser="text",
        local=True,
        commands=_QSUB_ALONE,
    ),
    Option(
        "runs_script",
        "x",
        help="with -I, run the script on the terminal, and not a shell",
        parser="switch",
        local=True,
        commands=_QSUB_ALONE,
    ),
    Option(
        "quiet", "z", help="do not print the id", parser="switch", local=True, commands=_QSUB_ALONE
    ),
    Option("blocks", parser="switch", w_name="block", local=True, commands=_QSUB_ALONE),
    # These are accepted with a warning, because TORQUE's scripts have them.
    Option(
        "idle_limit",
        "i",
        "COUNT",
        "draws a warning: an array's waiting elements need no limit",
        parser="idle_limit",
        local=True,
        commands=_ON_SUBMISSION,
    ),
    Option("job_radix", parser="job_radix", w_name="job_radix", local=True),
    # Only qalter has these.
    Option(
        "holds",
        "h",
        "KINDS",
        "the holds that are to stand: any of u, o and s, or n for none",
        parser="text",
        attribute="Hold_Types",
        commands=_QALTER_ALONE,
        while_running=True,
        per_element=True,
    ),
    Option(
        "slot_limit",
        "t",
        "[INDICES][%LIMIT]",
        "only these elements; how many may run at once",
        parser="elements_and_limit",
        commands=_QALTER_ALONE,
        while_running=True,
    ),
    Option(
        "attributes",
        "W",
        "ATTRIBUTES",
        "depend=, group_list=, umask=, stagein=, stageout=, x=, checkpoint_name=",
        parser="attributes",
        local=True,
        commands=_QALTER_ALONE,
    ),
    Option(
        "checkpoint_name",
        parser="rest_of_word",
        w_name="checkpoint_name",
        commands=_QALTER_ALONE,
        per_element=True,
    ),
    Option(
        "restart_status",
        parser="rest_of_word",
        w_name="checkpoint_restart_status",
        attribute="checkpoint_restart_status",
        commands=_QALTER_ALONE,
        while_running=True,
        per_element=True,
    ),
)

# The -W names that an error suggests. The others are TORQUE's second names for flags.
SUGGESTED_W_NAMES = "block, depend, fault_tolerant, group_list, stagein, stageout, umask or x"
# The flags that a command refuses, each with the reason.
UNSUPPORTED = {
    QSUB: {"D": "a root directory of a user's choosing is unsafe; use a container in the job"},
    QALTER: {"q": "use qmove", "x": "use qrun -H, or -l hostlist="},
}
# Where several rows set one field, the first is the one that describes it.
BY_FIELD = {option.field: option for option in reversed(OPTIONS)}


def flags_of(command: str) -> dict[str, Option]:
    """Returns the options for which a command has a flag, by letter."""
    return {option.letter: option for option in _options_of(command) if option.letter}


def w_names_of(command: str) -> dict[str, Option]:
    """Returns the options that a command takes as `-W NAME=VALUE`, by name."""
    return {option.w_name: option for option in _options_of(command) if option.w_name}


def for_getopt(flags: dict[str, Option]) -> Options:
    """Returns each flag's placeholder and help, in the order in which help lists them."""
    letters = sorted(flags, key=lambda letter: (letter.lower(), letter.isupper()))
    return {letter: (flags[letter].placeholder, flags[letter].help) for letter in letters}


def attribute_of(field: str) -> str:
    """Returns TORQUE's name for a field, such as `Resource_List.mem` for `resources.mem`."""
    name, dot, resource = field.partition(".")
    return BY_FIELD[name].attribute + dot + resource


def _options_of(command: str) -> list[Option]:
    return [option for option in OPTIONS if command in option.commands]

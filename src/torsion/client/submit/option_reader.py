"""The options that qsub and qalter share. The server checks the values that it has rules for."""

import os

from torsion.client.submit import option_values as values
from torsion.client.submit.paths import PathResolver
from torsion.client.submit.user_context import Submitter
from torsion.pbs import errors
from torsion.pbs.errors import illegal
from torsion.pbs.getopt import Options, split_list

OPTIONS: Options = {
    "a": ("TIME", "start no sooner than [[[[CC]YY]MM]DD]hhmm[.SS]"),
    "A": ("ACCOUNT", "the account to record the job under"),
    "c": ("CHECKPOINT", "none, enabled, shutdown, periodic, interval=MIN, depth=N, dir=, signal="),
    "e": ("PATH", "the file or directory for standard error"),
    "j": ("oe|eo|n", "join the streams in the output (oe) or the error (eo) file"),
    "k": ("STREAMS", "write output (o) or error (e) in your home, unless -o or -e names a file"),
    "K": ("SECONDS", "the time from TERM to KILL, instead of kill_delay"),
    "l": ("RESOURCES", "such as nodes=2:ppn=8:gpus=1, procs=N, walltime=HH:MM:SS and mem=SIZE"),
    "m": ("EVENTS", "mail on abort (a), begin (b), end (e) or failure (f); j: each element; n"),
    "M": ("ADDRESSES", "who gets the mail, instead of you"),
    "n": ("", "share the job's nodes with no other job"),
    "N": ("NAME", "the job's name"),
    "o": ("PATH", "the file or directory for standard output"),
    "p": ("PRIORITY", "from -1024 to 1023: its turn among your own jobs"),
    "P": ("PROJECT", "the project to record the job under"),
    "r": ("y|n", "whether the job may be run again if its node is lost"),
    "S": ("SHELL", "the login shell, which also runs a script that has no #! line"),
    "u": ("USER", "the user to run as, who must be the owner"),
    "v": ("VARIABLES", "pass NAME=VALUE, or NAME from your environment"),
    "W": ("ATTRIBUTES", "depend=, group_list=, umask=, stagein=, stageout=, x= and block=true"),
}
_TEXTS = {"A": "account", "c": "checkpoint", "N": "name", "P": "project", "u": "user_list"}
_SIZING = ("nodes", "ncpus", "procs", "select")
_JOINS = ("oe", "eo", "n")
# The attributes of -W whose values may hold commas.
_LISTS = ("depend", "stagein", "stageout", "x", "group_list", "Checkpoint", "Mail_Users")
# TORQUE's qsub also takes an attribute by its name in `qstat -f`.
_FLAGS_BY_ATTRIBUTE = {
    "Account_Name": "A",
    "Checkpoint": "c",
    "Error_Path": "e",
    "Job_Name": "N",
    "Join_Path": "j",
    "Keep_Files": "k",
    "Mail_Points": "m",
    "Mail_Users": "M",
    "Output_Path": "o",
    "Priority": "p",
    "Rerunable": "r",
    "Shell_Path_List": "S",
    "User_List": "u",
    "user_kill_delay": "K",
}
_ATTRIBUTES = "block, depend, fault_tolerant, group_list, stagein, stageout, umask or x"


class JobOptions:
    """A later option replaces an earlier one. Resources, variables and dependencies add up."""

    def __init__(self, warnings: list[str], submitter: Submitter | None = None) -> None:
        self.submitter = submitter or Submitter()
        self.fields: dict[str, object] = {}
        self.resources: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.paths = PathResolver(self.submitter, self.variables, warnings)
        self.warnings = warnings
        self._streams: dict[str, str] = {}
        self._lists: dict[str, list[str]] = {}
        self._size_is_inherited = False

    def let_size_be_replaced(self) -> None:
        """The ways of giving a size exclude each other, so the next one replaces all so far."""
        self._size_is_inherited = True

    def take(self, letter: str, value: str) -> None:
        fields = self.fields
        if letter in _TEXTS:
            fields[_TEXTS[letter]] = self._literal(letter, value)
        elif letter in "oe":
            if not value:
                raise illegal(letter, "the path is empty")
            self._streams[letter] = value
        elif letter == "l":
            self._take_resources(value)
        elif letter == "v":
            self._take_variables(value)
        elif letter == "W":
            self._take_attributes(value)
        elif letter == "j":
            if value not in _JOINS:
                raise illegal("j", f"{value!r} is not oe, eo or n")
            fields["join"] = value
        elif letter == "M":
            addresses = self._literal("M", value).replace(";", ",").split(",")
            fields["mail_users"] = [each.strip() for each in addresses if each.strip()]
        elif letter == "m":
            fields["mail_points"] = values.letters("m", value, "abefjpn")
        elif letter == "k":
            fields["keep"] = values.letters("k", value, "oedn")
        elif letter == "a":
            fields["not_before"] = values.moment("a", value)
        elif letter == "p":
            fields["priority"] = values.priority(value)
        elif letter == "K":
            fields["kill_delay"] = values.whole_number("K", value)
        elif letter == "r":
            fields["rerunnable"] = values.yes_or_no("r", value)
        elif letter == "S":
            fields["shell"] = os.fsencode(self.paths.shell(value))
        else:
            assert letter == "n"
            fields["exclusive"] = True

    def request(self) -> dict[str, object]:
        request, lists, keep = dict(self.fields), self._lists, str(self.fields.get("keep", ""))
        for letter, stream in (("o", "output"), ("e", "error")):
            kept_at_home = "~/" if letter in keep and "d" not in keep else None
            if given := self._streams.get(letter, kept_at_home):
                request[f"{stream}_host"], path = self.paths.stream(letter, given)
                request[f"{stream}_path"] = os.fsencode(path)
                self.paths.warn_of_unknown_variables(letter, path, exported="exported" in request)
        for field, name in (("stage_in", "stagein"), ("stage_out", "stageout")):
            if name in lists:
                request[field] = [self.paths.staging(item) for item in lists[name]]
        for field, name, separator in (("depend", "depend", ","), ("extensions", "x", ";")):
            if name in lists:
                request[field] = separator.join(lists[name])
        for name in self.resources.keys() & {"prologue", "epilogue"}:
            self.resources[name] = self.paths.absolute(self.resources[name])
        if "checkpoint" in request:
            items = str(request["checkpoint"]).split(",")
            request["checkpoint"] = ",".join(map(self._with_absolute_folder, items))
        pairs = self.variables.items()
        request["variables"] = {os.fsencode(name): os.fsencode(value) for name, value in pairs}
        return request | {"resources": self.resources}

    def take_resource(self, name: str, value: str | None) -> None:
        if value is None:
            complaint = f"Cannot find an attr=value pair in comma separated value '{name}'"
            raise errors.PbsError(1, complaint)
        if name in _SIZING and self._size_is_inherited:
            self._size_is_inherited = False
            self.resources = {it: old for it, old in self.resources.items() if it not in _SIZING}
        if name == "depend":
            self.take_attribute(name, value)
        else:
            self.resources[name] = value

    def take_attribute(self, name: str, value: str) -> None:
        if name == "group_list":
            self.fields[name] = values.plain_text("W", value)
        elif name in _FLAGS_BY_ATTRIBUTE:
            self.take(_FLAGS_BY_ATTRIBUTE[name], value)
        elif name in ("stagein", "stageout"):
            self._lists.setdefault(name, []).extend(_staged_items(value))
        elif name == "x":
            self._take_extensions(value)
        elif name in _LISTS:
            self._lists.setdefault(name, []).append(value)
        elif name == "node_exclusive":
            self.fields["exclusive"] = values.yes_or_no(f"W {name}", value)
        elif name == "umask":
            self.fields[name] = values.umask(value)
        elif name == "fault_tolerant":
            self.fields[name] = values.yes_or_no(f"W {name}", value)
        elif name in ("block", "interactive"):
            raise illegal("W", f"{name} can be given only to qsub")
        elif name == "job_radix":
            self.warnings.append("-W job_radix has no effect: the server reaches each node itself")
        else:
            raise errors.refusal(errors.UNKNOWN_ATTRIBUTE, f"-W {name} is not {_ATTRIBUTES}")

    def _take_extensions(self, text: str) -> None:
        for item in text.split(";"):
            if item.lower().startswith(("depend:", "depend=")):
                self.take_attribute("depend", item[len("depend:") :])
            else:
                self._lists.setdefault("x", []).append(item)

    def _with_absolute_folder(self, option: str) -> str:
        name, _, folder = option.partition("=")
        is_folder = name.strip().lower() == "dir" and folder.strip()
        return f"dir={self.paths.absolute(folder.strip())}" if is_folder else option

    def _literal(self, letter: str, value: str) -> str:
        if "$" in value:
            self.warnings.append(f"-{letter} {value} is taken as it stands: nothing is expanded")
        return values.plain_text(letter, value)

    def _take_resources(self, text: str) -> None:
        if not text.strip(", "):
            raise illegal("l", "it is empty")
        for item in filter(str.strip, split_list(values.plain_text("l", text))):
            name, equals, value = item.partition("=")
            self.take_resource(name.strip(), value.strip() if equals else None)

    def _take_variables(self, text: str) -> None:
        last = None
        for item, raw in zip(split_list(text), split_list(text, keep_quotes=True), strict=False):
            if not item:
                continue
            name, equals, value = item.partition("=")
            name = name.strip()
            if equals and name:
                self.variables[last := name] = value
            elif (own := self.submitter.variable(name)) is not None:
                self.variables[name], last = own, None
            elif name.isidentifier() and last:
                raise illegal(
                    "v",
                    f"{name} is not set here, so it may be part of {last}'s value; put a value"
                    f" that has commas in quotes, as in \"{last}='a,b'\", or give {name}=",
                )
            elif name.isidentifier():
                self.warnings.append(f"-v {name}: it is not set here, so the job will not have it")
            elif last:
                self.variables[last] += f",{raw}"
            else:
                raise illegal("v", f"{item!r} is not NAME or NAME=VALUE")

    def _take_attributes(self, text: str) -> None:
        pairs: list[list[str]] = []
        for item in split_list(text):
            name, equals, _ = item.partition("=")
            if equals and not (pairs and "@" in name):  # A staged path may have an `=` too.
                pairs.append([part.strip() for part in item.split("=", 1)])
            elif not pairs or pairs[-1][0] not in _LISTS:
                raise illegal("W", f"{item!r} is not NAME=VALUE")
            elif pairs[-1][0].startswith("stage"):
                pairs.append([pairs[-1][0], item])
            else:
                pairs[-1][1] += f",{item}"
        for name, value in pairs:
            self.take_attribute(name, value)


def _staged_items(text: str) -> list[str]:
    """A list that was in quotes comes whole. A comma that starts no new item is in a path."""
    while len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    items: list[str] = []
    for part in text.split(","):
        if items and not (_is_staged_item(items[-1]) and _is_staged_item(part)):
            items[-1] += f",{part}"
        else:
            items.append(part.strip())
    return items


def _is_staged_item(text: str) -> bool:
    return ":" in text.partition("@")[2]

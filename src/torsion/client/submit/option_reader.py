"""Reading the job options that qsub and qalter share, as the table of options describes them.

The client checks only what it must to build a message. The server checks the rest.
"""

from __future__ import annotations

import os

from torsion.client.submit import option_values as values
from torsion.client.submit.paths import PathResolver
from torsion.client.submit.user_context import UserContext
from torsion.pbs import errors, qsub_option_table
from torsion.pbs.errors import illegal
from torsion.pbs.getopt import split_list
from torsion.pbs.qsub_option_table import BY_FIELD, Option

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIZING = ("nodes", "ncpus", "procs", "select")
_JOINS = ("oe", "eo", "n")


class OptionReader:
    """Gathers options into the fields of a message.

    A later option replaces an earlier one, but resources, variables, dependencies and staged files
    add up. Each method `read_PARSER` reads the options whose row names that parser. It returns the
    value, or None if it has stored the value itself.
    """

    def __init__(
        self,
        flags: dict[str, Option],
        w_names: dict[str, Option],
        warnings: list[str],
        user: UserContext | None = None,
    ) -> None:
        self._flags = flags
        self._w_names = w_names
        self.user = user or UserContext()
        self.warnings = warnings
        self.sent: dict[str, Any] = {}  # By key of the message. Paths are still as they were typed.
        self.local: dict[str, Any] = {}  # By field, for the options that the command acts on.
        self.resources: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.paths = PathResolver(self.user, self.variables, warnings)
        self._lists: dict[str, list[str]] = {}  # By field, for the other options that add up.
        self._size_is_replaceable = False

    def take(self, letter: str, text: str) -> None:
        """Reads one flag, whose `text` is empty if it is a switch."""
        option = self._flags[letter]
        if option.parser == "switch":
            self._store(option, True)
        else:
            self.take_option(option, text)

    def take_option(self, option: Option, text: str) -> None:
        value = getattr(self, f"read_{option.parser}")(option, text)
        if value is not None:
            self._store(option, value)

    def take_resource(self, name: str, text: str | None) -> None:
        """`text` is None if the name has no `=` after it."""
        if text is None:
            error_text = f"Cannot find an attr=value pair in comma separated value '{name}'"
            raise errors.PbsError(1, error_text)
        if name in _SIZING and self._size_is_replaceable:
            self._size_is_replaceable = False
            for size in _SIZING:
                self.resources.pop(size, None)
        if name == "depend":
            self.take_option(BY_FIELD["dependencies"], text)
        else:
            self.resources[name] = text

    def let_size_be_replaced(self) -> None:
        """Makes the next size replace all so far, since the ways to give one exclude each other."""
        self._size_is_replaceable = True

    def shared_fields(self) -> dict[str, Any]:
        """Returns the message's fields, with their paths made absolute."""
        fields = dict(self.sent)
        self._resolve_streams(fields)
        for field in ("stage_in", "stage_out"):
            if field in self._lists:
                fields[field] = [self.paths.staged_file(field, item) for item in self._lists[field]]
        if "dependencies" in self._lists:
            fields["depend"] = ",".join(self._lists["dependencies"])
        if "extensions" in self._lists:
            fields["extensions"] = ";".join(self._lists["extensions"])
        for name in self.resources.keys() & {"prologue", "epilogue"}:
            self.resources[name] = self.paths.absolute(self.resources[name])
        if "checkpoint" in fields:
            items = fields["checkpoint"].split(",")
            fields["checkpoint"] = ",".join(map(self._with_absolute_directory, items))
        fields["variables"] = encode_variables(self.variables)
        fields["resources"] = self.resources
        return fields

    def unknown_attribute(self, name: str) -> errors.PbsError:
        cause = f"-W {name} is not {qsub_option_table.SUGGESTED_W_NAMES}"
        return errors.refusal(errors.UNKNOWN_ATTRIBUTE, cause)

    def read_switch(self, option: Option, text: str) -> bool:
        """Reads a switch in its `-W` form, which says yes or no."""
        return values.yes_or_no(f"W {option.w_name}", text)

    def read_text(self, option: Option, text: str) -> str:
        return text

    def read_plain_text(self, option: Option, text: str) -> str:
        return values.plain_text(option.flag, text)

    def read_literal(self, option: Option, text: str) -> str:
        """Reads plain text, and warns if it seems to expect a variable to be expanded."""
        if "$" in text:
            self.warnings.append(
                f"-{option.flag} {text} is taken as it stands: nothing is expanded"
            )
        return values.plain_text(option.flag, text)

    def read_yes_or_no(self, option: Option, text: str) -> bool:
        return values.yes_or_no(option.flag, text)

    def read_whole_number(self, option: Option, text: str) -> int:
        return values.whole_number(option.flag, text)

    def read_priority(self, option: Option, text: str) -> int:
        return values.priority(text)

    def read_umask(self, option: Option, text: str) -> int:
        return values.umask(text)

    def read_moment(self, option: Option, text: str) -> int:
        return values.moment(option.flag, text)

    def read_keep(self, option: Option, text: str) -> str:
        return values.letters(option.flag, text, "oedn")

    def read_mail_points(self, option: Option, text: str) -> str:
        return values.letters(option.flag, text, "abefjpn")

    def read_addresses(self, option: Option, text: str) -> list[str]:
        addresses = self.read_literal(option, text).replace(";", ",").split(",")
        return [address.strip() for address in addresses if address.strip()]

    def read_join(self, option: Option, text: str) -> str:
        if text not in _JOINS:
            raise illegal(option.flag, f"{text!r} is not oe, eo or n")
        return text

    def read_path(self, option: Option, text: str) -> str:
        """The path is made absolute later, because it may depend on other options."""
        if not text:
            raise illegal(option.flag, "the path is empty")
        return text

    def read_shell(self, option: Option, text: str) -> bytes:
        return os.fsencode(self.paths.shell(text))

    def read_job_radix(self, option: Option, text: str) -> None:
        self.warnings.append("-W job_radix has no effect: the server reaches each node itself")

    def read_dependencies(self, option: Option, text: str) -> None:
        self._lists.setdefault(option.field, []).append(text)

    def read_staged_files(self, option: Option, text: str) -> None:
        self._lists.setdefault(option.field, []).extend(_split_staged_files(text))

    def read_extensions(self, option: Option, text: str) -> None:
        for item in text.split(";"):
            if item.lower().startswith(("depend:", "depend=")):
                self.take_option(BY_FIELD["dependencies"], item[len("depend:") :])
            else:
                self._lists.setdefault(option.field, []).append(item)

    def read_resources(self, option: Option, text: str) -> None:
        if not text.strip(", "):
            raise illegal(option.flag, "it is empty")
        for item in split_list(values.plain_text(option.flag, text)):
            if item.strip():
                name, equals, value = item.partition("=")
                self.take_resource(name.strip(), value.strip() if equals else None)

    def read_variables(self, option: Option, text: str) -> None:
        """Reads `A=1,B`, where `B` comes from the user's environment.

        An item that cannot be a name is taken as more of the value before it, as in `A=1,2`.
        """
        last_assigned = None
        items, quoted_items = split_list(text), split_list(text, keep_quotes=True)
        for item, quoted in zip(items, quoted_items, strict=False):
            if not item:
                continue
            name, equals, value = item.partition("=")
            name = name.strip()
            if equals and name:
                self.variables[name] = value
                last_assigned = name
            elif (own_value := self.user.variable(name)) is not None:
                self.variables[name] = own_value
                last_assigned = None
            elif name.isidentifier() and last_assigned:
                raise illegal(
                    option.flag,
                    f"{name} is not set here, so it may be part of {last_assigned}'s value; put a"
                    f" value that has commas in quotes, as in \"{last_assigned}='a,b'\", or give"
                    f" {name}=",
                )
            elif name.isidentifier():
                self.warnings.append(f"-v {name}: it is not set here, so the job will not have it")
            elif last_assigned:
                self.variables[last_assigned] += f",{quoted}"
            else:
                raise illegal(option.flag, f"{item!r} is not NAME or NAME=VALUE")

    def read_attributes(self, option: Option, text: str) -> None:
        """Reads the value of `-W`, in which each `NAME=VALUE` is an option of its own."""
        for name, value in self._split_attributes(text):
            if name not in self._w_names:
                raise self.unknown_attribute(name)
            self.take_option(self._w_names[name], value)

    def _split_attributes(self, text: str) -> list[tuple[str, str]]:
        attributes: list[tuple[str, str]] = []
        for item in split_list(text):
            name, equals, value = item.partition("=")
            # A staged file's path may hold an `=` too.
            if equals and not (attributes and "@" in name):
                attributes.append((name.strip(), value.strip()))
                continue
            last = self._w_names.get(attributes[-1][0]) if attributes else None
            if last is None or not last.has_commas:
                raise illegal("W", f"{item!r} is not NAME=VALUE")
            if last.parser == "staged_files":
                attributes.append((last.w_name, item))
            else:
                attributes[-1] = (last.w_name, f"{attributes[-1][1]},{item}")
        return attributes

    def _store(self, option: Option, value: object) -> None:
        if option.local:
            self.local[option.field] = value
        else:
            self.sent[option.sent_as] = value

    def _resolve_streams(self, fields: dict[str, Any]) -> None:
        keep = fields.get("keep", "")
        for letter, stream in (("o", "output"), ("e", "error")):
            is_kept_at_home = letter in keep and "d" not in keep
            given = fields.get(f"{stream}_path", "~/" if is_kept_at_home else None)
            if given:
                host, path = self.paths.stream(letter, given)
                fields[f"{stream}_host"] = host
                fields[f"{stream}_path"] = os.fsencode(path)
                self.paths.warn_of_unknown_variables(letter, path, exported="exported" in fields)

    def _with_absolute_directory(self, checkpoint_option: str) -> str:
        name, _, directory = checkpoint_option.partition("=")
        if name.strip().lower() == "dir" and directory.strip():
            return f"dir={self.paths.absolute(directory.strip())}"
        return checkpoint_option


def encode_variables(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _split_staged_files(text: str) -> list[str]:
    """Splits a list that was in quotes. A comma that starts no new item is part of a path."""
    while len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    items: list[str] = []
    for part in text.split(","):
        if items and not (_is_staged_file(items[-1]) and _is_staged_file(part)):
            items[-1] += f",{part}"
        else:
            items.append(part.strip())
    return items


def _is_staged_file(text: str) -> bool:
    return ":" in text.partition("@")[2]

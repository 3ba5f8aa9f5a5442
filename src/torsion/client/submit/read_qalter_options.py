"""Reading qalter's options, and gathering them into an `alter` message."""

from torsion.client.submit import option_values as values
from torsion.client.submit.option_reader import OptionReader
from torsion.pbs import errors, qsub_option_table
from torsion.pbs.qsub_option_table import Option

FLAGS = qsub_option_table.flags_of(qsub_option_table.QALTER)
_W_NAMES = qsub_option_table.w_names_of(qsub_option_table.QALTER)


class QalterOptions(OptionReader):
    """The changes that one qalter command asks for."""

    def __init__(self) -> None:
        super().__init__(FLAGS, _W_NAMES, warnings=[])

    def message(self, jobs: list[str]) -> dict[str, object]:
        return self.shared_fields() | {"type": "alter", "jobs": jobs}

    def unknown_attribute(self, name: str) -> errors.PbsError:
        of_qsub = qsub_option_table.w_names_of(qsub_option_table.QSUB).get(name)
        if of_qsub and of_qsub.parser == "switch":
            return errors.illegal("W", f"{name} can be given only to qsub")
        return super().unknown_attribute(name)

    def read_attributes(self, option: Option, text: str) -> None:
        name, _, rest = text.partition("=")
        first = _W_NAMES.get(name)
        if first and first.parser == "rest_of_word":
            self.take_option(first, rest)
        else:
            super().read_attributes(option, text)

    def read_rest_of_word(self, option: Option, text: str) -> str:
        """Reads free text, which takes up the rest of its `-W`, commas included."""
        return values.plain_text(option.flag, text.strip("\"'"))

    def read_elements_and_limit(self, option: Option, text: str) -> None:
        elements, percent, limit = text.partition("%")
        # An empty -t, as from an unset variable, must not come to mean every element.
        self.sent["elements"] = elements if elements or not percent else None
        self.sent["slot_limit"] = limit if percent else None

"""`torsion completion`: print a shell script that completes flags, jobs, queues and nodes."""

import shlex
from argparse import Namespace

from torsion.commands.common.command_index import NAMES, CommandHelp, OptionHelp, entries
from torsion.commands.torsion.subcommands import build_parser

# Which names the script asks the cluster for, by the placeholder in --help. For any other
# placeholder it offers nothing, and the shell then offers file names.
_SOURCE_BY_PLACEHOLDER = {"JOB": "@jobs", "QUEUE": "@queues", "NODE": "@nodes"}
# zsh runs bash's completion functions through bashcompinit.
_ZSH_PRELUDE = (
    "autoload -Uz compinit bashcompinit; (( $+functions[compdef] )) || compinit -u; bashcompinit\n"
)
# `_torsion_words COMMAND PREVIOUS_WORD TYPED_WORD` prints what may come next, and fails for an
# unknown command. `_torsion_list` expands @jobs, @queues and @nodes. `_torsion` is the entry point.
_SCRIPT = r"""_torsion_words() {
    local flags= operands= values=
    case $1 in
@CASES@
        *) return 1 ;;
    esac
    case $3 in
        -*) printf '%s\n' "$flags" ;;
        *) echo "${values:-$operands}" ;;
    esac
}

_torsion_list() {
    export TORSION_RETRY_SECONDS=0
    case $1 in
        @jobs) qstat -u "$(id -un)" |
            awk '/^[0-9]/ && $10 != "C" { sub(/[.].*/, "", $1); print $1 }' ;;
        @queues) qstat -Q | awk 'NR > 2 { print $1 }' ;;
        @nodes) pbsnodes -l all | awk '{ print $1 }' ;;
        @files) ;;
        *) printf '%s\n' "$1" ;;  # echo would take -e and -n for its own.
    esac 2>/dev/null
}

_torsion() {
    local command=${COMP_WORDS[0]##*/} typed=${COMP_WORDS[COMP_CWORD]} index word
    for ((index = 1; index < COMP_CWORD; index++)); do
        word=${COMP_WORDS[index]}
        _torsion_words "$command $word" "" "" >/dev/null && command="$command $word"
    done
    COMPREPLY=()
    while IFS= read -r word; do
        [[ -n $word && $word == "$typed"* ]] && COMPREPLY+=("$word")
    done < <(
        for word in $(_torsion_words "$command" "${COMP_WORDS[COMP_CWORD - 1]}" "$typed"); do
            _torsion_list "$word"
        done
    )
    return 0
}

complete -o default -F _torsion @NAMES@
"""


def main(arguments: Namespace) -> int:
    parser = build_parser()
    cases = [_case_branch(entry) for name in NAMES for entry in entries(name, parser)]
    script = _SCRIPT.replace("@CASES@", "\n".join(cases)).replace("@NAMES@", " ".join(NAMES))
    if arguments.shell == "zsh":
        script = _ZSH_PRELUDE + script
    print(script, end="")
    return 0


def _case_branch(entry: CommandHelp) -> str:
    """The branch of `_torsion_words` for one command or subcommand."""
    flags: list[str] = []
    operands: list[str] = []
    value_branches = ""
    for option in entry.options:
        flags += option.flags
        if not option.flags:
            operands += option.choices
        elif option.value:
            values = shlex.quote(_values_of(option))
            value_branches += f" {'|'.join(option.flags)}) values={values} ;;"
    for placeholder, source in _SOURCE_BY_PLACEHOLDER.items():
        if placeholder in entry.operands:
            operands.append(source)
    branch = (
        f"        {shlex.quote(' '.join(entry.words))})"
        f" flags={shlex.quote(' '.join(flags))} operands={shlex.quote(' '.join(operands))}"
    )
    if value_branches:
        branch += f"\n            case $2 in{value_branches} esac"
    return f"{branch} ;;"


def _values_of(option: OptionHelp) -> str:
    """What to offer as the value of an option."""
    if option.choices:
        return " ".join(option.choices)
    return _SOURCE_BY_PLACEHOLDER.get(option.value.removesuffix("S"), "@files")

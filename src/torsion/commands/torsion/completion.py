"""Shell completion: flags and subcommands, and the cluster's jobs, queues and nodes."""

import argparse
import shlex

from torsion.commands.common.command_index import NAMES, CommandHelp, OptionHelp, entries

# By the placeholder in --help. Anything else is left to the shell, which offers files.
_KINDS = {"JOB": "@jobs", "QUEUE": "@queues", "NODE": "@nodes"}
_ZSH = (
    "autoload -Uz compinit bashcompinit; (( $+functions[compdef] )) || compinit -u; bashcompinit\n"
)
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


def script(shell: str, torsion: argparse.ArgumentParser) -> str:
    cases = "\n".join(_case(entry) for name in NAMES for entry in entries(name, torsion))
    text = _SCRIPT.replace("@CASES@", cases).replace("@NAMES@", " ".join(NAMES))
    return _ZSH * (shell == "zsh") + text


def _case(entry: CommandHelp) -> str:
    flags = " ".join(flag for option in entry.options for flag in option.flags)
    operands = [choice for it in entry.options if not it.flags for choice in it.choices]
    operands += (kind for name, kind in _KINDS.items() if name in entry.operands)
    values = "".join(
        f" {'|'.join(it.flags)}) values={shlex.quote(_values(it))} ;;"
        for it in entry.options
        if it.flags and it.value
    )
    return (
        f"        {shlex.quote(' '.join(entry.words))})"
        f" flags={shlex.quote(flags)} operands={shlex.quote(' '.join(operands))}"
        + (f"\n            case $2 in{values} esac" if values else "")
        + " ;;"
    )


def _values(option: OptionHelp) -> str:
    return " ".join(option.choices) or _KINDS.get(option.value.removesuffix("S"), "@files")

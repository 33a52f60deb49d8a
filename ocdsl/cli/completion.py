"""Shell completion. Each shell's script hands over the line so far, and gets one candidate a line.

Typer's own would put a space after `NAME=`, and loses its place in bash at each `=`.
"""

import dataclasses
import shlex
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import ocdsl


class Shell(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"


# With no candidates, each falls back on the names of files.
_SCRIPTS = {
    Shell.bash: r"""
_ocdsl() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do
        # bash replaces only what follows the last `=`.
        if [[ $COMP_WORDBREAKS == *=* && ${COMP_LINE:0:COMP_POINT} =~ ([^[:space:]]*=)[^[:space:]]*$ ]]; then
            word=${word#"${BASH_REMATCH[1]}"}
        fi
        [[ $word == *= ]] && compopt -o nospace 2>/dev/null
        COMPREPLY+=("$word")
    done < <("$1" completion bash --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
}
complete -o default -F _ocdsl ocdsl
""",
    Shell.zsh: r"""
_ocdsl() {
    local -a found
    found=(${(f)"$(${(Q)words[1]} completion zsh --line "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
    (( $#found )) || { _files; return }
    compadd -S '' -- ${(M)found:#*=}
    compadd -- ${found:#*=}
}
compdef _ocdsl ocdsl
""",
    Shell.fish: r"""
function __ocdsl
    set -l program (commandline -opc)[1]
    $program completion fish --line (commandline -cp | string collect) 2>/dev/null | string match -r '.+'
    or __fish_complete_path (commandline -ct)
end
complete -c ocdsl -f -a '(__ocdsl)'
""",
}


def completion(
    context: typer.Context,
    shell: Annotated[Shell, typer.Argument(metavar="bash|zsh|fish", help="The shell to write it for.")],
    line: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Print the script that makes Tab complete commands, flags, methods, options and params."""
    if line is None:
        print(_SCRIPTS[shell].strip())
        return
    for candidate in candidates(context.find_root().command, line):
        print(candidate)


def candidates(root: Any, line: str) -> list[str]:
    """What the line's last word could become, given the program's tree of commands."""
    _, *before, last = _words(line)
    command = root.commands.get(before[0]) if before else root
    if command is None:
        return []
    flag, equals, value = last.partition("=")
    joined = flag + equals if equals and last.startswith("--") else ""
    if joined:
        before, last = [*before, flag], value
    given, pending = _read(command, before[1:])
    found: Iterable[str]
    if not pending and last.startswith("-"):
        found = [*(o for p in _flags(command) if not p.hidden for o in p.opts), "--help"]
    elif command is root:
        found = root.commands
    else:
        flags = _flags(command)
        pending = pending or next((p for p in command.params if p not in flags and p.name not in given), None)
        found = _values(command.name, pending, given, last) if pending else ()
    return [joined + word for word in found if word.startswith(last)]


def _words(line: str) -> list[str]:
    """The program, and at least the word at the cursor, which may be empty or have an open quote."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *words, last = shlex.split(f"{line}\0{closing}")
            return [*(words or [""]), last.removesuffix("\0")]
    return ["", ""]


def _flags(command: Any) -> list[Any]:
    return [param for param in command.params if param.param_type_name == "option"]


def _read(command: Any, words: Sequence[str]) -> tuple[dict[str, str], Any]:
    """The values so far, by their parameters' names, and the flag that still waits for one."""
    flags = {spelling: flag for flag in _flags(command) for spelling in flag.opts}
    arguments = (param for param in command.params if param not in flags.values())
    given, pending = {}, None
    for word in words:
        spelling, equals, value = word.partition("=")
        if pending:
            given[pending.name], pending = word, None
        elif flag := flags.get(spelling):
            given[flag.name], pending = value, None if equals or flag.is_flag else flag
        elif argument := next(arguments, None):
            given[argument.name] = word
    return given, pending


def _values(command: str, parameter: Any, given: Mapping[str, str], start: str) -> Iterable[str]:
    match parameter.name:
        case "name":
            return ocdsl.examples()
        case "params" | "plant" | "over":
            return [f"{name}=" for name in _params(given.get("file"))]
        case "method":
            from ocdsl.methods import METHODS

            return METHODS
        case "form":
            from ocdsl.derive.symbolic import FORMS

            return FORMS
        case "option":
            return ["points="] if command == "density" else _options(_option_classes(command, given), start)
    words: list[str] = (parameter.metavar or "").split("|")
    return words if len(words) > 1 else ()


def _params(file: str | None) -> list[str]:
    """Those of a file with mistakes too."""
    from ocdsl.model.recipe import Recipe
    from ocdsl_grammar import tree

    with suppress(ocdsl.ProblemError):
        statements = Recipe.from_file(Path(file).expanduser()).parsed.statements if file else ()
        return [statement.name.id for statement in statements if isinstance(statement, tree.Param)]
    return []


def _option_classes(command: str, given: Mapping[str, str]) -> list[type[Any]]:
    """Of the method that would run; failing that, of all."""
    from ocdsl.methods import METHODS, driver

    name = "mppi" if command == "generate" else given.get("method")
    if name is None and "file" in given:
        with suppress(ocdsl.ProblemError):
            name = driver.choose(ocdsl.load(Path(given["file"]).expanduser()).model, None)[0].name
    if name not in METHODS:
        return [method.options for method in METHODS.values()]
    method, controls = METHODS[name], command == "generate" or (command == "simulate" and "method" in given)
    return [method.planning.options if method.planning and controls else method.options]


def _options(classes: Sequence[type[Any]], start: str) -> list[str]:
    """Their names or, after `NAME=`, the words that it takes."""
    found = []
    for options in classes:
        types = typing.get_type_hints(options)
        for field in dataclasses.fields(options):
            name = f"{field.name.removesuffix('_')}="
            found += [name + word for word in _spelled(types[field.name])] if "=" in start else [name]
    return list(dict.fromkeys(found))


def _spelled(kind: Any) -> Iterator[str]:
    if isinstance(kind, str):
        yield kind
    elif kind is bool:
        yield from ("true", "false")
    for part in typing.get_args(kind):
        yield from _spelled(part)

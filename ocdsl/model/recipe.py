"""A problem's text and the params given to it from outside: all that is needed to build its Model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.model.build import build
from ocdsl.model.build.data import DataFiles
from ocdsl.model.errors import ProblemError, suggestion
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import table
from ocdsl.model.model import Model, Param
from ocdsl_grammar import MAX_BYTES, Parsed, parse, parse_expression, tree, unparse


@dataclass(frozen=True)
class Recipe:
    parsed: Parsed
    files: DataFiles
    overrides: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def from_text(cls, text: str, name: str, folder: Path) -> "Recipe":
        return cls(parse(text, name), DataFiles(folder))

    @classmethod
    def from_file(cls, path: Path) -> "Recipe":
        try:
            with path.open(encoding="utf-8") as file:
                text = file.read(MAX_BYTES + 1)  # enough for the parser to refuse a longer one
        except OSError as error:
            raise ProblemError(f"cannot read '{path}': {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise ProblemError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
        return cls.from_text(text, str(path), path.parent)

    def __reduce__(self) -> tuple[Any, ...]:
        """A syntax tree may be too deep to pickle, so the text travels, with the data that it has loaded."""
        return _unpickled, (
            self.parsed.source.text,
            self.parsed.source.name,
            self.files,
            dict(self.overrides),
        )

    def model(self) -> Model:
        return build(self.parsed, self.files, self.overrides)

    def with_params(self, values: Mapping[str, Any]) -> "Recipe":
        recipe = self
        for name, value in values.items():
            recipe = recipe._with_param(name, value)
        return recipe

    def revalued(self, model: Model, values: Mapping[str, Any]) -> Model | None:
        """This recipe's model with new numbers in its params, and all else shared. It takes microseconds.

        None if it has to be built again: a param may decide its form, or a value needs checking.
        """
        known = {param.symbol.name: param for param in model.params}
        new: dict[Expr, Param] = {}
        for name, value in values.items():
            if name not in known or name in self._deciding:
                return None
            old, numbers = known[name], as_numbers(value)
            if numbers is None or numbers.shape != old.symbol.shape:
                return None
            if not np.isfinite(old.value).all():  # an infinite limit may have been left out
                return None
            new[old.symbol] = Param(old.symbol, numbers, table(numbers), old.span)
        stale = set(new)
        while more := {p.symbol for p in model.params if p.definition.symbols & stale} - stale:
            stale |= more
        while pending := stale - new.keys():
            at = Evaluator({**model.param_values, **{s: param.value for s, param in new.items()}})
            for p in model.params:
                if p.symbol in pending and not p.definition.symbols & pending:
                    new[p.symbol] = Param(p.symbol, at(p.definition), p.definition, p.span)
        if not all(np.isfinite(param.value).all() for param in new.values()):
            return None
        return replace(model, params=tuple(new.get(p.symbol, p) for p in model.params))

    @cached_property
    def _deciding(self) -> set[str]:
        """The names whose values the builder may put in or check, and all that go into them."""
        statements = self.parsed.statements
        params = {s.name.id for s in statements if isinstance(s, tree.Param)}
        functions = {s.name.id: s for s in statements if isinstance(s, tree.Function)}
        found: set[str] = set()
        sources: dict[str, set[str]] = defaultdict(set)
        for node in nodes_in(statements):
            found |= names_in(formative_parts(node))
            match node:
                case tree.Param() | tree.Function() | tree.Assignment(kind="let"):
                    sources[node.name.id] |= names_in([node.value])
                case tree.Call() if node.function.id in functions:
                    for name, argument in zip(
                        functions[node.function.id].parameters, node.arguments, strict=False
                    ):
                        sources[name.id] |= names_in([argument])
                case tree.Require() if names_in([node]) <= params:
                    found |= names_in([node])
        while more := {name for used in found for name in sources[used]} - found:
            found |= more
        return found

    def _with_param(self, name: str, value: Any) -> "Recipe":
        params = {s.name.id: s for s in self.parsed.statements if isinstance(s, tree.Param)}
        if name not in params:
            if self.parsed.diagnostics:
                return self  # the file's own mistakes come first, and one may hide this param
            known = f"its params are {', '.join(params)}" if params else "it has none"
            raise ProblemError(
                f"{self.parsed.source.name} has no param '{name}'; {suggestion(name, params, known)}"
            )
        if isinstance(value, str):
            others = {key: given for key, given in self.overrides.items() if key != name}
            return replace(self, parsed=_rewritten(self.parsed, params[name], value), overrides=others)
        if (numbers := as_numbers(value)) is None:
            raise ProblemError(
                f"the param '{name}' takes a real number, a full array of them or an expression as text"
            )
        return replace(self, overrides={**self.overrides, name: numbers})


def as_numbers(value: Any) -> Array | None:
    """A copy of a number, or of whatever holds real numbers in rows of one length; None for anything else."""
    if hasattr(value, "toarray"):  # SciPy's sparse arrays
        value = value.toarray()
    elif hasattr(value, "filled"):  # NumPy would read what lies under a mask
        value = value.astype(object).filled(np.nan)
    try:
        found = np.asarray(value)
        if found.dtype.kind == "O" and all(hasattr(entry, "__float__") for entry in found.flat):
            found = np.reshape([float(entry) for entry in found.flat], found.shape)
        return found.astype(float, order="C", casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        return None


def _unpickled(text: str, name: str, files: DataFiles, overrides: Mapping[str, Array]) -> Recipe:
    return Recipe(parse(text, name), files, overrides)


# The arguments of built-in functions that are lengths, times or a table's axes.
_FORMING = {name: slice(None) for name in ("zeros", "ones", "eye")} | {
    "at": slice(1),
    "linspace": slice(2, 3),
}


def formative_parts(node: object) -> Iterable[object]:
    """The parts of a node that decide a size, an index, a set, a law or a time."""
    match node:
        case tree.Subscript() | tree.Assignment():
            return node.indices
        case tree.Declaration():
            return node.shape, node.set, node.law
        case tree.Comprehension():
            return node.loops, node.condition
        case tree.Call(tree.Name("interp"), arguments):
            return arguments[len(arguments) // 2 : -1]
        case tree.Call(function, arguments):
            return arguments[_FORMING.get(function.id, slice(0))]
        case tree.Range() | tree.Set() | tree.Clause() | tree.Time() | tree.Phase() | tree.Jump():
            return [node]
        case tree.Observe() | tree.SolveWith():
            return [node]
    return ()


def nodes_in(roots: Iterable[object]) -> Iterator[object]:
    pending = list(roots)
    while pending:
        node = pending.pop()
        if isinstance(node, tuple):
            pending += node
        elif is_dataclass(node):
            yield node
            pending += (getattr(node, part.name) for part in fields(node) if part.compare)


def names_in(roots: Iterable[object]) -> set[str]:
    return {node.id for node in nodes_in(roots) if isinstance(node, tree.Name)}


def _rewritten(parsed: Parsed, param: tree.Param, text: str) -> Parsed:
    """The file with this expression in place of the param's own, on the same lines."""
    source, value, mistakes = parse_expression(text, f"the value of {param.name.id}")
    if value is None:
        raise ProblemError.at(source, *mistakes)
    lines, span = parsed.source.lines, param.span
    extra = "\n" * (span.end_line - span.line)
    written = f"({unparse(value)}{extra})" if extra else unparse(value)
    before, after = lines[span.line - 1][: span.column - 1], lines[span.end_line - 1][span.end_column - 1 :]
    changed = f"{before}{param.name.id} = {written}{after}"
    return parse("\n".join([*lines[: span.line - 1], changed, *lines[span.end_line :]]), parsed.source.name)

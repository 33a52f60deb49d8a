"""A problem's text and the params given to it from outside: all that is needed to build its Model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.model.build import build
from ocdsl.model.build.data import DataFiles
from ocdsl.model.errors import ProblemError, suggestion
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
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

    def model(self) -> Model:
        return build(self.parsed, self.files, self.overrides)

    def with_params(self, values: Mapping[str, Any]) -> "Recipe":
        recipe = self
        for name, value in values.items():
            recipe = recipe._with_param(name, value)
        return recipe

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
        try:
            numbers = np.asarray(value).astype(float, casting="same_kind")
        except (TypeError, ValueError):
            raise ProblemError(
                f"the param '{name}' takes a number, an array of numbers or an expression as text"
            ) from None
        return replace(self, overrides={**self.overrides, name: numbers})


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

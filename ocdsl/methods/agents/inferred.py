"""A function that infers afresh at each state. It has no table, so it is saved as its problem."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Self

from ocdsl.model.build import build
from ocdsl.model.build.data import DataFiles
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.model.rewrites import minimizing
from ocdsl.results.solution import StateFunction
from ocdsl_grammar import parse


@dataclass(frozen=True, eq=False)
class Inferred(StateFunction):
    text: str
    params: Mapping[str, Array]
    loaded: Sequence[tuple[str, str | None, Array]]  # each file, column and its numbers
    options: Mapping[str, Any]
    is_value: bool

    @classmethod
    def of(cls, model: Model, options: Any, *, is_value: bool = False, **known: object) -> Self:
        """`known` are cached properties that need not be worked out again."""
        params = {p.symbol.name: p.value for p in model.params}
        loaded = [(*key, values) for key, values in model.loaded.items()]
        made = cls(model.source.text, params, loaded, asdict(options), is_value)
        vars(made).update(known, model=model)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def model(self) -> Model:
        """A saved problem reads no files."""
        files = DataFiles(None, {(name, column): values for name, column, values in self.loaded})
        return minimizing(build(parse(self.text, "<saved>"), files, self.params))

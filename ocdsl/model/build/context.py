"""What is known while a file is being built: its names so far, its mistakes, and where things stand."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from ocdsl.model.build.data import DataFiles
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import FUNCTIONALS, Expr, Kind, Shape, postorder
from ocdsl.model.functionals import bare, functionals
from ocdsl.model.graph import ONE, apply, symbol
from ocdsl.model.model import Horizon
from ocdsl_grammar import tree
from ocdsl_grammar.diagnostics import Diagnostic, Source, Span

MAX_ENTRIES = 10**8
MAX_AXES = 12
DT = symbol("dt", "dt")


class Mistake(Exception):
    """Ends the statement in hand; the others are still checked."""

    def __init__(self, at: tree.Node | Span, message: str, fix: str) -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic(at.span if isinstance(at, tree.Node) else at, message, fix)


class AlreadyReported(Exception):
    """The statement in hand uses a name whose own definition is at fault."""


class NeedsConstant(Mistake):
    """A size or a time depends on loop indices. The loop that owns one is then written out."""

    def __init__(self, at: tree.Node, indices: tuple[Expr, ...]) -> None:
        super().__init__(at, "this must not depend on a loop index", "write it with params only")
        self.indices = indices


@dataclass(frozen=True)
class Scope:
    """Where in an expression we are."""

    names: Mapping[str, Expr] = field(default_factory=dict)  # loop indices and a function's parameters
    guard: Expr = ONE  # for which indices and params this branch is chosen
    uncertain: bool = False  # whether the path also decides that
    every_step: bool = False  # whether it is evaluated at each time at which a control is chosen
    loops: tuple[int, ...] = ()  # the lengths of the loops around it
    expanding: bool = False  # inside a function's body, or a loop that is written out
    depth: int = 0

    def given(self, condition: Expr) -> "Scope":
        if condition.constant and not condition.shape:
            return replace(self, guard=apply("and", self.guard, condition))
        return replace(self, uncertain=True)


@dataclass(frozen=True)
class Extent:
    """The range of a quantity that takes whole values."""

    least: float
    greatest: float


@dataclass
class Context:
    source: Source
    files: DataFiles
    discrete: bool
    stops: bool
    diagnostics: list[Diagnostic] = field(default_factory=list)
    values: dict[str, Expr] = field(default_factory=dict)
    functions: dict[str, tree.Function] = field(default_factory=dict)
    enums: dict[str, tuple[str, ...]] = field(default_factory=dict)
    declared: dict[str, list[tree.Statement]] = field(default_factory=dict)
    extents: dict[Expr, Extent] = field(default_factory=dict)
    places: dict[Expr, list[Span]] = field(default_factory=dict)
    calls: dict[tuple[object, ...], Expr] = field(default_factory=dict)
    value: Evaluator = field(default_factory=lambda: Evaluator({}))
    horizon: Horizon | None = None
    expansions: int = 0

    def report(self, mistake: Mistake) -> None:
        self.diagnostics.append(mistake.diagnostic)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self.report(mistake)
        except AlreadyReported:
            assert self.diagnostics, "a statement must never be dropped in silence"

    @property
    def time(self) -> Horizon:
        if self.horizon is None:
            raise AlreadyReported
        return self.horizon

    @property
    def time_kind(self) -> str:
        return "discrete" if self.discrete else "continuous"

    @property
    def endless(self) -> bool:
        return self.time.end.constant and bool(np.isinf(self.value(self.time.end)))

    @property
    def along_path(self) -> tuple[Kind, ...]:
        """The kinds of symbol that have a value at each time."""
        always: tuple[Kind, ...] = ("time", "state", "control", "variable", "unknown")
        return (*always, "noise", "auxiliary") if self.discrete else always

    def check_times(self, times: Expr, at: tree.Node) -> None:
        if not times.constant:
            return
        values, ends = self.value(times), (self.time.start, self.time.end)
        first, last = (
            float(self.value(e)) if e.constant else s * np.inf for e, s in zip(ends, (-1, 1), strict=True)
        )
        slack = 1e-12 * abs(values)
        for time in values[~((values >= first - slack) & (values <= last + slack) & np.isfinite(values))]:
            raise Mistake(
                at, f"the time {time:g} is outside the horizon", f"keep it within [{first:g}, {last:g}]"
            )
        for time in values[values != np.floor(values)] if self.discrete else ():
            raise Mistake(at, f"the time {time:g} is between two steps", "give a whole number")

    def lookup(self, name: str) -> Expr:
        if name not in self.values:
            raise AlreadyReported
        return self.values[name]

    def keyword(self, name: str) -> str:
        """The word that declares this name, or "" if nothing does."""
        match self.declared.get(name):
            case [tree.Declaration(keyword=keyword) | tree.Broken(keyword=keyword), *_]:
                return keyword
            case [tree.Assignment() | tree.Function(), *_]:
                return "let"
            case [statement, *_]:
                return type(statement).__name__.lower()
        return ""

    def quote(self, at: tree.Node | Span) -> str:
        return self.source.excerpt(at.span if isinstance(at, tree.Node) else at, 40)

    def restrict(self, expr: Expr, at: tree.Node, what: str, *kinds: Kind, fix: str = "") -> Expr:
        """`expr`, if it holds only params and symbols of these kinds, and no functional."""
        for functional in functionals(expr):
            span = next((p for p in self.places.get(functional, ()) if at.span.covers(p)), at.span)
            fix = "it belongs in the objective or in a 'require'"
            raise Mistake(span, f"{what} cannot hold '{functional.op}(…)'", fix)
        self.forbid(expr, at, f"{what} cannot depend on {{}}", fix or _allowed(kinds), *kinds)
        return expr

    def forbid(self, expr: Expr, at: tree.Node, message: str, fix: str, *allowed: Kind) -> None:
        """Refuse the first symbol outside the functionals that is no param and not of an allowed kind."""
        for culprit in bare(expr):
            if culprit.data.kind not in ("param", *allowed):
                span = self._blame(expr, culprit, at.span)
                raise Mistake(span, message.format(describe(culprit)), fix.format(self.quote(span)))

    def _blame(self, expr: Expr, culprit: Expr, within: Span) -> Span:
        """The smallest piece of text that brings the symbol in, be it only the name of a `let`."""
        sheltered = [span for f in functionals(expr) for span in self.places.get(f, ())]
        for e in postorder(expr, children=lambda e: () if e.op in FUNCTIONALS else e.args):
            for span in self.places.get(e, ()) if culprit in e.symbols else ():
                if within.covers(span) and not any(shelter.covers(span) for shelter in sheltered):
                    return span
        return within


def following(state: Expr) -> Expr:
    """Stands for `next(x)` or `dx` until the dynamics of `x` are known."""
    return symbol(state.name, "auxiliary", state.shape)


def describe(culprit: Expr) -> str:
    phrases = {
        "time": "the time '{}'",
        "increment": "the differential 'd{}'",
        "dt": "the differential 'dt'",
        "auxiliary": "the change of '{}'",
    }
    return phrases.get(culprit.data.kind, f"the {culprit.data.kind} '{{}}'").format(culprit.name)


def _allowed(kinds: tuple[Kind, ...]) -> str:
    words = ["numbers", "params"]
    words += [k if k == "time" else k + "s" for k in kinds if k not in ("increment", "dt", "auxiliary")]
    return f"use only {', '.join(words[:-1])} and {words[-1]} here"


def shape_words(shape: Shape) -> str:
    if len(shape) < 2:
        return f"a vector of {shape[0]}" if shape else "a scalar"
    return f"a {'×'.join(map(str, shape))} {'matrix' if len(shape) == 2 else 'array'}"


def check_size(shape: Shape, at: tree.Node) -> None:
    if max((math.prod(shape), *shape)) > MAX_ENTRIES:
        raise Mistake(at, "this has more than 10^8 entries, the limit for an array", "make it smaller")
    if len(shape) > MAX_AXES:
        raise Mistake(at, f"this has more than {MAX_AXES} axes and loops, the limit", "nest it less deeply")

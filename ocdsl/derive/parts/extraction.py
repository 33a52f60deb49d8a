"""One small model for several alike parts.

The parts' expressions are written out together. An index that differs between them becomes a param, and where
their forms differ, they are split into groups and written again.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ocdsl.derive.parts.statements import Family
from ocdsl.derive.parts.summands import moving
from ocdsl.derive.parts.tracing import Ints, Rows, Tracer
from ocdsl.model.arrays import entries
from ocdsl.model.expr import REDUCTIONS, Array, Expr, node
from ocdsl.model.graph import ZERO, apply, combine, const, get, indices, rebuild, stack, substitute, symbol
from ocdsl.model.model import Constraint, Distribution, Model, Objective, Param, Set, Term


@dataclass(frozen=True, eq=False)
class Kind:
    """Parts with one model. Its quantities have the file's names, and hold a part's elements as a vector."""

    members: Ints  # the numbers of the parts
    model: Model  # of the first; its objective has no end cost, and its constraints none on the end
    varying: dict[Expr, Array]  # the params that differ, one value a member: `model.at(varying)` is a batch

    def of(self, member: int) -> Model:
        """The model of the member at this position. Only the values of params differ."""
        params = [
            replace(p, value=np.array(v := self.varying[p.symbol][member]), definition=const(float(v)))
            if p.symbol in self.varying
            else p
            for p in self.model.params
        ]
        return replace(self.model, params=tuple(params)) if self.varying else self.model


@dataclass(frozen=True)
class Shared:
    """A family, with the part that each instance belongs to, or -1."""

    family: Family
    owner: Ints


def kinds(tracer: Tracer, owner: Ints, families: Sequence[Shared]) -> list[Kind]:
    found, pending = [], [np.arange(owner.max() + 1)]
    while pending:
        members = pending.pop()
        try:
            found.append(_Extractor(tracer, owner, members).kind(families))
        except _Unlike as unlike:
            pending += [members[unlike.key == key] for key in np.unique(unlike.key)]
    return sorted(found, key=lambda kind: kind.members[0])


class _Unlike(Exception):
    def __init__(self, key: Any) -> None:
        self.key = key


def _same(key: Any) -> int:
    if (key != key[0]).any():
        raise _Unlike(key)
    return int(key[0])


_Request = tuple[Expr, Rows]
_Steps = Generator[_Request, Expr, Expr]


class _Extractor:
    def __init__(self, tracer: Tracer, owner: Ints, members: Ints) -> None:
        self.tracer, self.model, self.members, self.count = tracer, tracer.model, members, len(members)
        self.rank = np.full(owner.max() + 2, -1)  # of each part among the members
        self.rank[members] = np.arange(self.count)
        self.places: dict[Expr, Ints] = {}  # of each member's elements in the file's array
        self.local: dict[Expr, Expr] = {}
        for s, offset in tracer.offsets.items():
            places = self._owned(owner[offset : offset + s.size])
            if own := places.shape[1]:
                self.places[s] = places
                self.local[s] = s if own == s.size else symbol(s.name, s.data.kind, (own,)[: own > 1])
        self._indices: dict[bytes, tuple[Expr, Ints]] = {}
        self._done: dict[tuple[Expr, tuple[bytes, ...]], Expr] = {}

    def kind(self, families: Sequence[Shared]) -> Kind:
        model, local = self.model, self.local
        states = [
            replace(
                state,
                symbol=local[x],
                set=self._set(x, state.set),
                start=self._law(x, start)
                if isinstance(start, Distribution)
                else start and self._own(x, start),
                dynamics=(replace(d, rate=self._own(x, d.rate), diffusion=self._own(x, d.diffusion)),),
            )
            for state in model.states
            if (x := state.symbol) in local
            for start, d in [(state.start, state.dynamics[0])]
        ]
        controls = [
            replace(c, symbol=local[c.symbol], set=self._set(c.symbol, c.set))
            for c in model.controls
            if c.symbol in local
        ]
        noises = [
            replace(w, symbol=local[w.symbol], law=self._law(w.symbol, w.law))
            for w in model.noises
            if w.symbol in local
        ]
        terms, constraints = self._goals(families)
        total = apply("add", ZERO, *(term.value for term in terms))
        small = replace(
            model,
            states=tuple(states),
            controls=tuple(controls),
            noises=tuple(noises),
            lets={},
            constraints=tuple(constraints),
            objective=model.objective and Objective(False, total, tuple(terms), model.objective.span),
            guesses={local[s]: self._own(s, e) for s, e in model.guesses.items() if s in local},
            domains={
                local[s]: (self._own(s, low), self._own(s, high))
                for s, (low, high) in model.domains.items()
                if s in local
            },
            preference=None,
        )
        varying = {s: values.astype(float) for s, values in self._indices.values()}
        added = [Param(s, np.array(v[0]), const(float(v[0])), model.time.span) for s, v in varying.items()]
        return Kind(self.members, replace(small, params=(*model.params, *added)), varying)

    def _owned(self, owner: Ints) -> Ints:
        """For each member, the positions at which it is the owner."""
        mine = np.flatnonzero((rank := self.rank[owner]) >= 0)
        each = _same(np.bincount(rank[mine], minlength=self.count))
        return mine[np.argsort(rank[mine], kind="stable")].reshape(self.count, each)

    def _goals(self, families: Sequence[Shared]) -> tuple[list[Term], list[Constraint]]:
        terms, constraints = [], []
        for shared in families:
            family, source = shared.family, shared.family.source
            if family.chosen:
                found = [family.scalar * node("kl", (w,)) for w in [self.local.get(family.chosen)] if w]
            else:
                rows, _ = self.tracer.instances(family.over)
                found = [
                    self._written(family.scalar, {i: values[mine] for i, values in rows.items()})
                    for mine in self._owned(shared.owner).T
                ]
            if found and isinstance(source, Constraint):
                constraints.append(replace(source, condition=combine("and", found)))
            elif found and isinstance(source, tuple):
                op, time = source
                value = apply(op, *([time] if time else []), combine("add", found))
                terms.append(Term(self.model.source.excerpt(family.span), value, family.span))
        return terms, constraints

    def _set(self, s: Expr, within: Set) -> Set:
        return replace(within, lower=self._own(s, within.lower), upper=self._own(s, within.upper))

    def _law(self, s: Expr, law: Distribution) -> Distribution:
        arguments = []
        for argument in law.arguments:
            if law.name == "wiener" and argument.shape != s.shape:
                places = self.places[s]
                block = places[:, :, None] * s.size + places[:, None, :]
                arguments.append(self._array(argument, block, self.local[s].shape * 2))
            else:
                arguments.append(self._own(s, argument))
        return replace(law, arguments=tuple(arguments))

    def _own(self, s: Expr, array: Expr) -> Expr:
        """The members' elements of an array that has the shape of `s`, and perhaps further axes."""
        further = array.size // s.size
        places = self.places[s][:, :, None] * further + np.arange(further)
        return self._array(array, places, self.local[s].shape + array.shape[len(s.shape) :])

    def _array(self, array: Expr, places: Ints, shape: tuple[int, ...]) -> Expr:
        columns = places.reshape(self.count, -1).T
        return stack([self._written(*self._entry(array, {}, column)) for column in columns], shape)

    def _entry(self, array: Expr, rows: Rows, place: Ints) -> _Request:
        if not array.shape:
            return array, rows
        if array.op == "stack" and moving(array):
            return array.args[_same(place)], rows
        over = array.bound if array.op == "tabulate" else indices(array.shape)
        at = {i: axis + 1 for i, axis in zip(over, np.unravel_index(place, array.shape), strict=True)}
        return array.args[0] if array.op == "tabulate" else get(array, *over), {**rows, **at}

    def _written(self, e: Expr, rows: Rows) -> Expr:
        """It keeps its own stack, so that a graph may be of any depth."""
        pending: list[tuple[tuple[Expr, tuple[bytes, ...]], _Steps]] = []
        while True:
            key = e, tuple(rows[i].tobytes() for i in e.free)
            if (answer := self._done.get(key)) is None:
                pending.append((key, self._steps(e, rows)))
            while pending:
                key, steps = pending[-1]
                try:
                    e, rows = next(steps) if answer is None else steps.send(answer)
                    break
                except StopIteration as finished:
                    answer = self._done[key] = finished.value
                    pending.pop()
            else:
                assert answer is not None
                return answer

    def _steps(self, e: Expr, rows: Rows) -> _Steps:
        tracer, count = self.tracer, self.count
        if not moving(e):
            return substitute(e, {i: self._index(rows[i]) for i in e.free})
        if e.op == "symbol":
            return e
        if e.shape:
            found = []
            for k in range(e.size):
                found.append((yield self._entry(e, rows, np.full(count, k))))
            return stack(found, e.shape)
        if not _same(tracer.alive(e, rows, count)):
            return ZERO
        if e.op == "where" and e.args[0].constant:
            return (yield e.args[2 - _same(tracer.value(e.args[0], rows, count) != 0)], rows)
        if e.op == "get" and (place := tracer.position(e, rows, count)) is not None:
            if (array := e.args[0]).op != "symbol":
                return (yield self._entry(array, rows, place))
            return entries(self.local[array])[_same((self.places[array] == place[:, None]).argmax(axis=1))]
        requests = self._terms(e, rows) if e.op in REDUCTIONS else [(argument, rows) for argument in e.args]
        found = []
        for request in requests:
            found.append((yield request))
        return combine(REDUCTIONS[e.op][0], found or [ZERO]) if e.op in REDUCTIONS else rebuild(e, found)

    def _terms(self, e: Expr, rows: Rows) -> list[_Request]:
        """Of a sum, only those that are not zero."""
        term, counter = e.args[0], e.data.data
        values = np.tile(np.arange(counter.first, counter.last + 1), (self.count, 1))
        if e.op in ("sum", "any"):
            inner = {i: np.repeat(rows[i], counter.length) for i in e.free} | {e.data: values.ravel()}
            alive = self.tracer.alive(term, inner, values.size).reshape(values.shape)
            values = values[alive].reshape(self.count, _same(alive.sum(axis=1)))
        return [(term, {**rows, e.data: np.ascontiguousarray(column)}) for column in values.T]

    def _index(self, values: Ints) -> Expr:
        if (values == values[0]).all():
            return const(int(values[0]))
        name = f"part index {len(self._indices) + 1}"
        return self._indices.setdefault(values.tobytes(), (symbol(name, "param"), values))[0]

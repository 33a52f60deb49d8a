"""Which arms are interchangeable. Two are if the problem, with them swapped, has the same formulas.

The formulas are compared for every control, with the params put in and the order of operands ignored.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.structure import cost
from ocdsl.model.arrays import entries, row
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import unflatten
from ocdsl.model.graph import ONE, SMALL, combine, const, stack, substitute_all, symbol, table
from ocdsl.model.model import Model, State

MOST_CASES = 400  # of a control and a label, for each of which the formulas are written out
_FLATTENED = ("add", "mul", "min", "max", "and", "or")

_Part = tuple[Expr, *tuple[int, ...]]  # a scalar; or an array, and one of its rows from 0
_Formulas = dict[tuple[Hashable, ...], Expr]  # by role; a role names the scalar that it is about


@dataclass(frozen=True)
class Exchange:
    """Arms count from 0. Of the arms that are alike, each is exchanged with the next."""

    arms: tuple[int, int]
    parts: Sequence[tuple[_Part, _Part]]  # that change places
    label: Expr | None  # a state that holds the number of an arm, from 1
    controls: tuple[int, ...]  # what each control becomes, by its place in the list


def exchanges(model: Model, controls: Array) -> list[Exchange]:
    """`controls` has every flat control as a row."""
    first = model.unknowns[0].symbol
    count = first.shape[0] if first.shape else sum(not u.symbol.shape for u in model.unknowns)
    if not 1 < count <= SMALL:
        return []
    labels = [state for state in model.states if _may_be_label(model, state, count)]
    found: list[list[Exchange]] = [[]]
    for label in (None, *labels):
        if len(controls) * (count + 1 if label else 1) <= MOST_CASES and len(found[-1]) < count - 1:
            found.append(list(_Comparison(model, controls, label).exchanges(count)))
    return max(found, key=len)


def _may_be_label(model: Model, state: State, count: int) -> bool:
    if state.shape or not state.set.integer or state.set.members is not None or state.boundary:
        return False
    others = state.dynamics[0].rate.symbols - {state.symbol, *model.u}
    low, high = model.value(state.set.lower), model.value(state.set.upper)
    return all(s.constant for s in others) and bool(0 <= low <= 1 and count <= high <= count + 1)


class _Comparison:
    def __init__(self, model: Model, controls: Array, label: State | None) -> None:
        self._model, self._label, self._numbers = model, label, dict[Hashable, int]()
        randoms = [random.symbol for random in (*model.noises, *model.unknowns)]
        self._scalars = {
            s: stack([symbol(f"{s.name} #{k}", s.data.kind) for k in range(s.size)], s.shape)
            for s in (*model.x, *randoms)
        }
        known = self._scalars | {name: _numbers(value) for name, value in model.param_values.items()}
        formulas = self._formulas()
        ends = [int(model.value(end)) for end in (label.set.lower, label.set.upper)] if label else [0, 0]
        self._labels, self._cases = range(ends[0], ends[1] + 1), list[dict[int, _Formulas]]()
        for control in controls:
            put = known | {u: _numbers(value) for u, value in unflatten(model.u, control).items()}
            self._cases.append({})
            for value in self._labels:
                here = substitute_all(
                    [*formulas.values()], put | ({label.symbol: const(value)} if label else {})
                )
                self._cases[-1][value] = dict(zip(formulas, here, strict=True))
        self._plain = self._signatures({}, {})

    def _formulas(self) -> _Formulas:
        model, parts = self._model, cost(self._model)
        found: _Formulas = {("at", time): charge for time, charge in parts.waypoints.items()}
        found |= {("running",): parts.running, ("final",): parts.terminal}
        found[("require",)] = combine("and", [ONE, *(c.condition for c in model.constraints)])
        found[("stop",)] = model.stop.condition if model.stop else ONE
        arrays = [(s.symbol, "next", s.dynamics[0].rate) for s in model.states]
        arrays += [(s.symbol, end, getattr(s.set, end)) for s in model.states for end in ("lower", "upper")]
        for random in (*model.noises, *model.unknowns):
            arrays += [
                (random.symbol, f"{random.law.name} {k}", a) for k, a in enumerate(random.law.arguments)
            ]
        for name, role, array in arrays:
            scalars, values = entries(self._scalars[name]), entries(array)
            width = len(values) // max(len(scalars), 1)
            found |= {(role, scalars[k // width], k % width): value for k, value in enumerate(values)}
        return found

    def exchanges(self, count: int) -> Iterator[Exchange]:
        lasts: list[int] = []  # of each class so far
        for arm in range(count):
            tried = (self._exchange(last, arm, count, wide) for last in lasts for wide in (True, False))
            if found := next(filter(None, tried), None):
                lasts.remove(found.arms[0])
                yield found
            lasts.append(arm)

    def _exchange(self, i: int, j: int, count: int, wide: bool) -> Exchange | None:
        """If it is `wide`, every array with a row for each arm is swapped; if not, only the unknowns."""
        unknowns = [u.symbol for u in self._model.unknowns]
        listed = [s.symbol for s in self._model.states if s.set.members and len(s.set.members.shape) == 2]
        places: list[tuple[_Part, _Part]]
        if unknowns[0].shape:
            arrays = [s for s in (self._scalars if wide else unknowns) if s.shape[:1] == (count,)]
            places = [((s, i), (s, j)) for s in arrays if s not in listed]
        else:
            scalars = [s for s in unknowns if not s.shape]
            places = [((scalars[i],), (scalars[j],))]
        renamed: dict[Expr, Expr] = {}
        for pair in places:
            for a, b in zip(
                *(entries(row(self._scalars[s], *(k + 1 for k in at))) for s, *at in pair), strict=True
            ):
                renamed |= {a: b, b: a}
        controls, swapped = (
            list[int](),
            self._signatures(renamed, {i + 1: j + 1, j + 1: i + 1} if self._label else {}),
        )
        for signature in swapped:
            match = [k for k, own in enumerate(self._plain) if own == signature and k not in controls]
            if not match:
                return None
            controls.append(match[0])
        return Exchange((i, j), places, self._label.symbol if self._label else None, tuple(controls))

    def _signatures(self, renamed: Mapping[Expr, Expr], relabelled: Mapping[int, int]) -> list[Hashable]:
        formulas = [e for case in self._cases for each in case.values() for e in each.values()]
        number = self._numbered([*formulas, *map(const, self._labels)], renamed)
        own = self._label and ("next", self._scalars[self._label.symbol], 0)

        def entry(value: int, role: tuple[Hashable, ...], e: Expr) -> Hashable:
            # Only a number can be relabelled, so anything else there matches nothing.
            content = (
                (relabelled.get(e.data, e.data) if e.op == "const" else object())
                if role == own
                else number[e]
            )
            names = tuple(renamed.get(part, part) if isinstance(part, Expr) else part for part in role)
            return relabelled.get(value, value), names, content

        return [
            frozenset(
                itertools.starmap(entry, ((v, *item) for v, each in case.items() for item in each.items()))
            )
            for case in self._cases
        ]

    def _numbered(self, exprs: Sequence[Expr], renamed: Mapping[Expr, Expr]) -> dict[Expr, int]:
        """Expressions get one number if they differ only in the order of operands."""
        number: dict[Expr, int] = {}
        operands: dict[Expr, list[int]] = {}
        for e in postorder(*exprs):
            merges = e.op in _FLATTENED
            args = [k for a in e.args for k in (operands[a] if merges and a.op == e.op else [number[a]])]
            operands[e] = sorted(args) if merges or e.op in ("eq", "ne") else args
            key = (e.op, renamed.get(e, e).data, *operands[e])
            number[e] = self._numbers.setdefault(key, len(self._numbers))
        return number


def _numbers(values: Array) -> Expr:
    values = np.asarray(values)
    return table(values) if values.size > SMALL else stack(map(const, values.ravel().tolist()), values.shape)

"""A model as a few CasADi functions, which no mesh changes.

Along the path they take `z`: the states, the controls, the constants, the time and the phase's number.
The constants are the variables, and then any functional that has to be an unknown of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import casadi as ca
import numpy as np

from ocdsl.lowering.casadi import Integers, Lowering, take
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.nlp import Element
from ocdsl.methods.trajectory.timeline import timeline
from ocdsl.model.arrays import broadcast
from ocdsl.model.conditions import Relation, relations
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import flatten, size
from ocdsl.model.functionals import INSTANTS, Lifted, lift
from ocdsl.model.graph import ONE, ZERO, apply, combine, gathered, opened, substitute, symbol, where
from ocdsl.model.model import Constraint, Model, State
from ocdsl.model.rewrites import mapped
from ocdsl_grammar.diagnostics import Span

PHASE = symbol("the phase", "auxiliary")


@dataclass(frozen=True)
class Demand:
    """Where `mask` holds, `residual` must be zero, or at most zero."""

    residual: Expr
    mask: Expr
    equal: bool
    span: Span


@dataclass(frozen=True)
class Rows:
    values: ca.SX
    equal: Flags
    spans: list[Span]

    @classmethod
    def of(cls, parts: Sequence[tuple[ca.SX, bool, Span]]) -> "Rows":
        counts = [values.numel() for values, _, _ in parts]
        equal = np.repeat(np.array([part[1] for part in parts], bool), counts)
        spans = [part[2] for part, count in zip(parts, counts, strict=True) for _ in range(count)]
        return cls(ca.vertcat(ca.SX(0, 1), *(part[0] for part in parts)), equal, spans)

    @property
    def lower(self) -> Array:
        return np.where(self.equal, 0, -np.inf)


class Formulation:
    """`node` takes `z` and an interval's length h, to h × (rates, integrands) and the path constraints.

    `ends` takes the states and controls at each tap, the constants and the events' times, to the objective
    and the constraints that bind once. To these `integral_weights` adds the integrals.
    """

    @np.errstate(all="ignore")
    def __init__(self, model: Model) -> None:
        if model.noises:  # they have no effect, or the method would have refused them
            model = mapped(model, lambda e: substitute(e, {w: broadcast(ZERO, w.shape) for w in model.w}))
        assert model.objective is not None
        self.model, self.discrete = model, model.time.discrete
        terms = [term.value for term in model.objective.terms]
        once = [d for c in model.constraints if c.once for d in _demands(model, c)]
        always = [d for c in model.constraints if not c.once for d in _demands(model, c)]
        plain, self._lifted = lift([*terms, *(demand.residual for demand in once + always)])
        lifted = [replace(d, residual=r) for d, r in zip(once + always, plain[len(terms) :], strict=True)]
        terms, once, always = plain[: len(terms)], lifted[: len(once)], lifted[len(once) :]
        self._integrals = [f for f in self._lifted if f.op not in INSTANTS]

        self.flows = [*map(_rate, model.states), *(f.body for f in self._integrals)]
        self.along_path = [*self.flows, *(e for demand in always for e in (demand.residual, demand.mask))]
        self.varies_in_time = any(e.mentions("time") for e in self.along_path)
        waypoints = [f.time for f in self._lifted if f.time is not None]
        self.timeline = timeline(model, waypoints, self.along_path)

        self._held = _held(self._lifted, self.along_path, [*terms, *(demand.residual for demand in once)])
        self.constants = [variable.symbol for variable in model.variables] + self._held
        self.symbols = [*model.x, *model.u, *self.constants]
        self.nx, self.nu, self.nq = size(model.x), size(model.u), size([f.body for f in self._integrals])
        self.x, self.u = slice(0, self.nx), slice(self.nx, self.nx + self.nu)
        self.c = slice(self.u.stop, size(self.symbols))
        self._set_bounds()
        self._build_path(always)
        self._build_ends(terms, once)

    def _set_bounds(self) -> None:
        model = self.model
        quantities = (*model.states, *model.controls, *model.variables)
        unbounded = np.full(size(self._held), np.inf)
        self.lower = np.append(flatten(model.value, [q.set.lower for q in quantities]), -unbounded)
        self.upper = np.append(flatten(model.value, [q.set.upper for q in quantities]), unbounded)
        starts = [
            model.value(s.start).ravel() if isinstance(s.start, Expr) and s.start.constant else np.nan
            for s in model.states
        ]
        parts = [np.broadcast_to(start, s.size) for start, s in zip(starts, model.x, strict=True)]
        self.start = np.concatenate([np.zeros(0), *parts])  # NaN where it is to be found

    def _build_path(self, always: Sequence[Demand]) -> None:
        model = self.model
        self.z, length = ca.SX.sym("z", self.c.stop + 2), ca.SX.sym("h")
        inputs = _named([*self.symbols, model.time.symbol, PHASE], self.z)
        if self.discrete:
            inputs[model.time.symbol] = ca.floor(inputs[model.time.symbol] + 0.5)
        self.lowering = lower = Lowering(model.param_values, inputs)
        flows = lower(*self.flows)
        if self.discrete:
            flows -= ca.vertcat(self.z[self.x, 0], ca.SX.zeros(self.nq))
        parts, masks = [], [ca.SX(0, 1)]
        for demand in always:
            kept = _kept(model, demand)
            parts.append(
                (take(lower(where(demand.mask, demand.residual, ZERO)), kept), demand.equal, demand.span)
            )
            masks.append(take(lower(demand.mask), kept))
        self.path_rows = Rows.of(parts)
        values = self.path_rows.values
        self.point = Element(self.z, ca.vertcat(flows, values))
        self.node = Element(ca.vertcat(self.z, length), ca.vertcat(length * flows, values))
        self.active = Element(self.z, ca.vertcat(*masks))
        rows, columns = np.array(ca.jacobian_sparsity(values, self.z).get_triplet(), np.intp)
        self.mixed = np.zeros(values.numel(), bool)  # the path constraints that hold a control
        self.mixed[rows[(columns >= self.u.start) & (columns < self.u.stop)]] = True
        self.edge = Element(self.z, take(values, np.flatnonzero(~self.mixed)))

    def _build_ends(self, terms: Sequence[Expr], once: Sequence[Demand]) -> None:
        model, line = self.model, self.timeline
        self._taps: dict[tuple[int, bool], ca.SX] = {}
        self._times = ca.SX.sym("times", len(line.events))
        self._known = _named(self.constants, self.z[self.c, 0])
        integrals = ca.SX.sym("integrals", self.nq)
        sums = _named([f.symbol for f in self._integrals], integrals)
        definitions = []
        events = {"initial": 0, "final": len(line.events) - 1}
        for f in self._lifted:
            if f.op in INSTANTS:
                k = events[f.op] if f.time is None else line.waypoints[f.time]
                value = self._at(k, k == 0)(f.body)
            else:
                value = sums[f.symbol]
            if f.symbol in self._held:
                definitions.append((self._known[f.symbol] - value, True, model.time.span))
            else:
                self._known[f.symbol] = value
        lower = Lowering(model.param_values, self._known)
        term_values = lower(*terms)
        parts = [(ca.sum1(term_values), False, model.time.span), *definitions]
        parts += [(take(lower(d.residual), _kept(model, d)), d.equal, d.span) for d in once]
        for state in model.states:
            if isinstance(state.start, Expr) and not state.start.constant:
                parts.append((self._at(0, True)(state.symbol - state.start), True, state.span))
        for k, event in enumerate(line.events):
            if not event.constant:
                parts.append((self._times[k] - lower(event), True, model.time.span))
        links = [*self._links()]
        self.end_rows = Rows.of(parts + links)
        self.held_rows = slice(1, 1 + size(self._held))
        self.first_link = len(self.end_rows.spans) - len(links) * self.nx

        self.taps = list(self._taps)  # an event, and whether the tap is just after it
        inputs = ca.vertcat(*self._taps.values(), self.z[self.c, 0], self._times)
        values = self.end_rows.values
        self.ends = Element(inputs, ca.substitute(values, integrals, ca.SX.zeros(self.nq)))
        self.integral_weights: Array = (
            ca.evalf(ca.jacobian(values, integrals)).full().reshape(values.numel(), -1)
        )
        self.terms = Element(ca.vertcat(inputs, integrals), term_values)

    def _links(self) -> Iterator[tuple[ca.SX, bool, Span]]:
        model = self.model
        for phase, event in zip(model.phases, self.timeline.phase_ends.tolist(), strict=False):
            carried = self._at(event, False)(*(phase.jumps.get(x, x) for x in model.x))
            yield self._at(event, True)(*model.x) - carried, True, phase.span

    def _at(self, event: int, after: bool) -> Lowering:
        tap = self._taps.setdefault((event, after), ca.SX.sym("tap", self.u.stop))
        here = _named(self.model.x + self.model.u, tap) | {self.model.time.symbol: self._times[event]}
        return Lowering(self.model.param_values, self._known | here)

    @cached_property
    def affine(self) -> Flags:
        """The controls that the rates and the integrands are straight lines in."""
        flows, u = self.point.outputs[: self.nx + self.nq, 0], self.z[self.u, 0]
        slopes = ca.gradient(ca.dot(ca.SX.sym("weights", flows.numel()), flows), u)
        rows, columns = np.array(ca.jacobian_sparsity(slopes, u).get_triplet(), np.intp)
        return np.logical_not(np.bincount(rows[rows == columns], minlength=self.nu))

    @cached_property
    def feedthrough(self) -> Element | None:
        """H_ux·f_u for each affine control, from `z` and the weights of the flows. None if all are zero."""
        if not self.affine.any():
            return None
        flows, x, u = self.point.outputs[: self.nx + self.nq, 0], self.z[self.x, 0], self.z[self.u, 0]
        weights = ca.SX.sym("weights", flows.numel())
        mixed = ca.jacobian(ca.gradient(ca.dot(weights, flows), u), x)
        values = ca.sum2(mixed * ca.jacobian(flows[self.x, 0], u).T) * ca.DM(self.affine.astype(float))
        return None if values.is_zero() else Element(ca.vertcat(self.z, weights), values)


def _named(symbols: Sequence[Expr], column: ca.SX) -> dict[Expr, ca.SX]:
    ends = np.cumsum([s.size for s in symbols]).tolist()
    return {s: column[end - s.size : end, 0] for s, end in zip(symbols, ends, strict=True)}


def _rate(state: State) -> Expr:
    rate = state.dynamics[-1].rate
    for phase, dynamics in enumerate(state.dynamics[:-1]):
        rate = where(apply("eq", PHASE, phase), dynamics.rate, rate)
    return rate


def _demands(model: Model, constraint: Constraint) -> Iterator[Demand]:
    during = ONE
    if constraint.phases is not None:
        during = combine("or", [apply("eq", PHASE, phase) for phase in constraint.phases])
    for relation in _smooth(relations(constraint.condition)):
        test, guard = relation.test, apply("and", relation.guard, during)
        if test.constant:
            yield Demand(
                gathered(relation.over, 1 - test), gathered(relation.over, guard), False, constraint.span
            )
            continue
        for side, no_limit in zip(test.args, (-np.inf, np.inf), strict=True):
            if side.constant and test.op != "eq" and (model.value(side) == no_limit).any():
                guard = apply("and", guard, apply("ne", side, no_limit))
        yield Demand(relation.residual, gathered(relation.over, guard), test.op == "eq", constraint.span)


def _smooth(pending: list[Relation]) -> Iterator[Relation]:
    """An upper limit on an `abs` or a `max`, or a lower one on a `min`, is a limit on each of its parts."""
    while pending:
        relation = pending.pop(0)
        if relation.test.op not in ("lt", "le"):
            yield relation
            continue
        low, high = map(opened, relation.test.args)
        lows = (low.args[0], -low.args[0]) if low.op == "abs" else low.args if low.op == "max" else (low,)
        highs = high.args if high.op == "min" else (high,)
        if len(lows) == len(highs) == 1:
            yield relation
        else:
            pending += [replace(relation, test=apply("le", a, b)) for a in lows for b in highs]


def _kept(model: Model, demand: Demand) -> Integers:
    """The elements that can ever apply."""
    return np.flatnonzero(model.value(demand.mask)) if demand.mask.constant else np.arange(demand.mask.size)


def _held(lifted: Sequence[Lifted], along_path: Sequence[Expr], at_ends: Sequence[Expr]) -> list[Expr]:
    """The functionals that must be unknowns to keep the program sparse.

    Those are all that are used along the path, and the integrals that are used other than linearly.
    """

    def linear_in(e: Expr) -> Sequence[Expr]:
        varying = [arg for arg in e.args if not arg.constant]
        scaled = len(varying) == 1 and (e.op == "mul" or (e.op in ("div", "get") and varying[0] is e.args[0]))
        return varying if scaled or e.op in ("add", "neg", "sum", "stack", "tabulate") else ()

    leaves = [e for e in postorder(*at_ends, children=linear_in) if e.args and not linear_in(e)]
    nonlinear = {s for e in (*leaves, *(f.body for f in lifted)) for s in e.symbols}
    on_path = {s for e in along_path for s in e.symbols}
    return [f.symbol for f in lifted if f.symbol in (on_path if f.op in INSTANTS else on_path | nonlinear)]

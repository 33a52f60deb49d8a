"""Whether a path stays where a condition holds, also between its steps.

Testing only at the steps errs by order √dt. Within a step the path is a Brownian bridge, which crosses a
flat wall with probability exp(-2 h₀ h₁ / v): h₀ and h₁ are its distances at the two ends, and v is the
variance of h over the step (Gobet 2000). That exponent is the *clearance*. Only the least one counts,
so a wall that is stated twice is crossed once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ocdsl.methods.sampling.process import DT, END, MIDDLE, TINY
from ocdsl.model.arrays import broadcast, reduce_all, row
from ocdsl.model.calculus import along, degree, derivative
from ocdsl.model.conditions import relations
from ocdsl.model.expr import COMPARISONS, CONDITIONS, REDUCTIONS, Expr, postorder
from ocdsl.model.graph import (
    INF,
    ONE,
    SMALL,
    ZERO,
    apply,
    combine,
    elementwise,
    get,
    index,
    indices,
    instances,
    opened,
    rebuild,
    reduce,
    substitute,
    where,
)
from ocdsl.model.model import Model, State

_CLEAR = 80  # a crossing is then less likely than any rounding, and its probability is not yet subnormal
_OVERSHOOT = Fraction(1, 1000)  # of a step, so that a crossing point is surely on the far side
_CORRECTIONS = 3  # of a crossing point, towards a curved wall
_DUALS = {"and": "or", "or": "and", "all": "any", "any": "all"}
_LOGIC = {*_DUALS, "not", "where"}

Point = dict[Expr, Expr]
Stages = Sequence[tuple[Fraction, Point]]  # of a Runge-Kutta rule, each with its weight


def negated(condition: Expr) -> Expr:
    """With the `not` moved inwards."""
    done: dict[Expr, Expr] = {}
    for e in postorder(condition, children=lambda e: e.args if e.op in _DUALS else ()):
        if e.op not in _DUALS:
            done[e] = apply("not", e)
        elif e.op in REDUCTIONS:
            done[e] = reduce(_DUALS[e.op], e.bound, done[e.args[0]])
        else:
            done[e] = apply(_DUALS[e.op], *(done[arg] for arg in e.args))
    return done[condition]


def infinite(model: Model, cost: Expr) -> Expr:
    """Where a cost is +inf because it says so, which makes a wall."""
    found: dict[Expr, tuple[Expr, Expr]] = {}  # where each part is +inf, and where it is -inf

    def parts(e: Expr) -> Sequence[Expr]:
        return () if e.constant else (opened(e),) if opened(e) is not e else e.args

    for e in postorder(cost, children=parts):
        signs = [found[part] for part in parts(e)]
        if e.constant and not e.shape and (abs(model.value(e)) == float("inf")).any():
            found[e] = (apply("eq", e, INF), apply("eq", e, -INF))
        elif all(sign is ZERO for pair in signs for sign in pair):
            found[e] = (ZERO, ZERO)
        else:
            found[e] = (_infinite(e, signs, 0), _infinite(e, signs, 1))
    return found[cost][0]


def _infinite(e: Expr, signs: list[tuple[Expr, Expr]], side: int) -> Expr:
    if e.op == "where":
        test = e.args[0]
        return apply("or", apply("and", test, signs[1][side]), apply("and", negated(test), signs[2][side]))
    if e.op in ("mul", "div"):
        cases = [
            apply("and", signs[k][side ^ flip], apply("lt", *(e.args[1 - k], ZERO)[:: 1 if flip else -1]))
            for k in range(2 if e.op == "mul" else 1)
            for flip in (0, 1)
        ]
        return combine("or", cases)
    if e.op == "sum":
        return reduce("any", e.bound, signs[0][side])
    if e.op == "add" or opened(e) is not e:
        return combine("or", [pair[side] for pair in signs])
    return signs[0][1 - side] if e.op == "neg" else ZERO


def confined(state: State, value: Expr, *, fold: bool = True) -> Expr:
    """A periodic state wrapped; a reflecting one turned back, or only held at its end."""

    def wrapped(x: Expr, low: Expr, high: Expr) -> Expr:
        if state.set.integer:  # both ends belong to the set
            return low + apply("mod", x - low, high - low + 1)
        return x - (high - low) * apply("floor", (x - low) / (high - low))

    def reflected(x: Expr, low: Expr, high: Expr) -> Expr:
        if fold:
            x = where(apply("lt", x, low), 2 * low - x, where(apply("lt", high, x), 2 * high - x, x))
        return where(apply("lt", x, low), low, where(apply("lt", high, x), high, x))

    rule = wrapped if state.boundary == "periodic" else reflected
    return elementwise(rule, value, state.set.lower, state.set.upper) if state.boundary else value


def periods(model: Model) -> list[Expr]:
    """Of each state; zeros if it is not periodic."""
    return [
        s.set.upper - s.set.lower if s.boundary == "periodic" else broadcast(ZERO, s.shape)
        for s in model.states
    ]


def angles(model: Model) -> list[Expr]:
    """The cosine and sine of each periodic state."""
    periodic = [state for state in model.states if state.boundary == "periodic"]
    turns = [(s.symbol - s.set.lower) * (math.tau / (s.set.upper - s.set.lower)) for s in periodic]
    return [apply(function, turn) for turn in turns for function in ("cos", "sin")]


def averaged(rate: Expr, stages: Stages) -> Expr:
    """Over a step. With no stages, it is the rate at the step's start."""
    return apply("add", *(substitute(rate, point) * weight for weight, point in stages)) if stages else rate


@dataclass(frozen=True)
class Step:
    """One Euler step, or one of discrete time."""

    model: Model
    moves: Point  # by state; affine in the normals
    normals: Sequence[Expr]
    jumps: Point | None = None  # in discrete time, where the moves lead; a sum would round it
    stages: Stages = ()

    def point(self, moves: Point, time: Expr, *, fold: bool = True) -> Point:
        states = {s.symbol: confined(s, s.symbol + moves[s.symbol], fold=fold) for s in self.model.states}
        return states | {self.model.time.symbol: time}

    @property
    def end(self) -> Point:
        if self.jumps is None:
            return self.point(self.moves, END)
        states = {s.symbol: confined(s, self.jumps[s.symbol]) for s in self.model.states}
        return states | {self.model.time.symbol: END}


class _Crossing:
    """Of the surface on which the two sides of a comparison are equal."""

    def __init__(self, step: Step, atom: Expr) -> None:
        self.step, self.time = step, step.model.time.symbol
        self.before = atom.args[1] - atom.args[0]
        after = substitute(self.before, {x: x + move for x, move in step.moves.items()} | {self.time: END})
        change = along(self.before, step.moves)
        gradient = {z: derivative(change, z) for z in step.normals if z in change.symbols}
        variance = along(change, gradient)
        side = "le" if atom.op == "le" else "lt"
        self.passed = apply("ne", apply(side, 0, self.before), apply(side, 0, after))
        bridge = where(apply("lt", 0, variance), self.before * after / (variance / 2), INF)
        self.clearance = where(self.passed, ZERO, INF if variance is ZERO else bridge)
        self.blind = change is ZERO
        # A step that passed the surface met it on the way; any other touched it in the noise's direction.
        self.direction = {
            x: where(self.passed, move, along(move, gradient)) for x, move in step.moves.items()
        }
        self.slope = where(self.passed, after - self.before, variance)
        reach = apply("abs", self.before) + apply("abs", after)
        self.across = where(self.passed, self.slope, -apply("sign", self.before) * reach)

    def point(self, overshoot: Expr | Fraction = _OVERSHOOT, corrections: int = _CORRECTIONS) -> Point:
        """Just across the surface."""
        beyond = self.across * overshoot
        length = (beyond - self.before) / self.slope
        for _ in range(corrections):
            free = {x: x + length * d for x, d in self.direction.items()} | {self.time: self._when(length)}
            length += (beyond - substitute(self.before, free)) / self.slope
        moves = {x: length * d for x, d in self.direction.items()}
        return self.step.point(moves, self._when(length), fold=False)

    def _when(self, length: Expr) -> Expr:
        return self.time + DT * where(self.passed, length, Fraction(1, 2))


class Region:
    """The states at which a condition holds."""

    def __init__(self, step: Step, condition: Expr) -> None:
        self.step, self.condition = step, at_middle(step.model.time.symbol, condition)
        self.rough = False  # whether some of its edge is not flat, so that the bridge may miss it
        self._crossings: list[tuple[Sequence[Expr], Expr, _Crossing]] = []
        clearances = [INF]
        for relation in relations(self.condition):
            clause = _written_out(apply("or", negated(relation.guard), relation.test))
            found = [(relation.over, *pair) for pair in self._exits(clause)]
            ends = apply("and", clause, substitute(clause, step.end))
            least = where(ends, combine("min", [INF, *(clearance for _, clearance, _ in found)]), ZERO)
            clearances.append(reduce("least", relation.over, least))
            self._crossings += found
        self.clearance = combine("min", clearances)

    @property
    def survival(self) -> Expr:
        """The probability of staying inside through this step."""
        if all(crossing.clearance is where(crossing.passed, ZERO, INF) for *_, crossing in self._crossings):
            return apply("lt", 0, self.clearance)
        return 1 - apply("exp", -apply("min", self.clearance, _CLEAR))

    def exit(self) -> Point:
        """Where and when a path that leaves in this step does so."""
        nearest = apply("min", self.clearance, _CLEAR) * (1 + _OVERSHOOT)
        chosen = [(over, apply("le", c, nearest), cross.point()) for over, c, cross in self._crossings]
        count = apply("add", ZERO, *(reduce("sum", over, test) for over, test, _ in chosen))

        def coordinate(now: Expr, end: Expr, *crossed: Expr) -> Expr:
            picks = [
                reduce("sum", over, test * x) for (over, test, _), x in zip(chosen, crossed, strict=True)
            ]
            return where(
                self.condition, where(apply("lt", 0, count), apply("add", ZERO, *picks) / count, end), now
            )

        ends = self.step.end.items()
        return {x: elementwise(coordinate, x, end, *(point[x] for *_, point in chosen)) for x, end in ends}

    def _exits(self, clause: Expr) -> Iterator[tuple[Expr, _Crossing]]:
        """Each comparison's clearance, which counts only if the clause fails just across it."""
        bounded = {state.symbol for state in self.step.model.states if state.boundary}
        parts = postorder(clause, children=lambda e: e.args if _is_logic(e) else ())
        atoms = [part for part in parts if not _is_logic(part) and part.mentions("state")]
        for atom in (*atoms, *self._seams(clause)):
            crossing = _Crossing(self.step, atom) if atom.op in COMPARISONS else None
            self.rough |= crossing is None or degree(crossing.before, self.step.model.x) > 1
            if crossing is None or crossing.blind:
                continue
            if atom.op in ("lt", "le") and bounded & atom.symbols:  # the far side may be out of reach
                across = crossing.point()
            else:  # every test of this same surface changes, however it curves
                across = crossing.point(TINY, 0) | {
                    a: apply("not", a) for a in atoms if {*a.args} == {*atom.args}
                }
            alone = clause in (atom, apply("not", atom)) and atom in across
            yield where(ZERO if alone else substitute(clause, across), INF, crossing.clearance), crossing

    def _seams(self, clause: Expr) -> Iterator[Expr]:
        """A periodic state jumps at its ends, and may land outside."""
        sets = {state.symbol: state.set for state in self.step.model.states if state.boundary == "periodic"}
        for e in postorder(clause):
            array, *position = e.args if e.op == "get" else (e,)
            if array in sets and not e.shape and set(e.free) <= set(clause.free):
                yield apply("le", get(sets[array].lower, *position), e)
                yield apply("lt", e, get(sets[array].upper, *position))


def _is_logic(e: Expr) -> bool:
    return e.op in _LOGIC and not e.bound


def _written_out(clause: Expr) -> Expr:
    """With its short `any` and `all` term by term, and the two walls of an `abs` apart."""
    done: dict[Expr, Expr] = {}
    for e in postorder(clause, children=lambda e: e.args if _is_logic(e) else ()):
        if e.op in ("any", "all") and e.data.data.length <= SMALL:
            done[e] = _written_out(combine(REDUCTIONS[e.op][0], instances(e.bound, e.args[0])))
        elif e.op in ("lt", "le") and (kinked := [side for side in e.args if side.op == "abs"]):
            sides = [substitute(e, {kinked[0]: sign * kinked[0].args[0]}) for sign in (1, -1)]
            done[e] = apply("and" if kinked[0] is e.args[0] else "or", *sides)
        elif opened(e) is not e:
            done[e] = _written_out(opened(e))
        else:
            done[e] = rebuild(e, [done[arg] for arg in e.args]) if _is_logic(e) else e
    return done[clause]


def at_middle(time: Expr, condition: Expr) -> Expr:
    """A test of time alone switches at a step's end, so its value in the middle holds throughout."""
    done: dict[Expr, Expr] = {}

    def parts(e: Expr) -> Sequence[Expr]:
        return e.args if time in e.symbols and (e.mentions("state") or e.op not in CONDITIONS) else ()

    for e in postorder(condition, children=parts):
        if parts(e):
            done[e] = rebuild(e, [done[arg] for arg in e.args])
        else:
            done[e] = substitute(e, {time: MIDDLE}) if e.op in CONDITIONS else e
    return done[condition]


def inside_bounds(model: Model, state: State) -> Expr:
    """A state's set as a condition, if it is a wall."""
    tests = [ONE]
    for low, high, end in ((state.set.lower, state.symbol, 0), (state.symbol, state.set.upper, 1)):
        if not state.boundary and (abs(model.value((low, high)[end])) < float("inf")).any():
            tests.append(reduce_all("all", apply("le", low, high)))
    if (members := state.set.members) is not None:
        k, over = index(1, members.shape[0], "k"), indices(state.shape)
        if len(members.shape) == 2:
            tests.append(reduce("any", [k], reduce_all("all", apply("eq", state.symbol, row(members, k)))))
        else:
            listed = reduce("any", [k], apply("eq", get(state.symbol, *over), get(members, k)))
            tests.append(reduce("all", over, listed))
    return combine("and", tests)

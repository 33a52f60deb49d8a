"""A path's action without its noise, as a smooth function of the normals.

Newton's method cannot see a wall, so each one becomes a spring. It starts `SOFTNESS` and a half away from
the wall, in units of how far the noise spreads that distance, and a path that still breaks the wall is
tried again with a smaller softness.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ocdsl.methods.sampling.process import DT, END, MIDDLE, TEMPERATURE
from ocdsl.methods.sampling.requirements import clauses, misses
from ocdsl.methods.sampling.walls import Step, at_middle, infinite, inside_bounds, negated, periods
from ocdsl.model.arrays import inner, reduce_all
from ocdsl.model.calculus import along, derivative
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.functionals import Cost, split
from ocdsl.model.graph import (
    ONE,
    ZERO,
    apply,
    combine,
    elementwise,
    opened,
    reduce,
    substitute,
    substitute_all,
    symbol,
    where,
)

# Each start of the search has its own. It stops at FINISH, and PULL draws it to the file's guess.
SETTINGS = SOFTNESS, FINISH, PULL = [
    symbol(f"route {n}", "auxiliary") for n in ("softness", "finish", "pull")
]
DURATION = symbol("route duration", "param")  # of the grid
SUMS = ("action", "springs", "contact", "breach")
_CLEARANCE, _TRESPASS = 1.5, -3.0
_BROKEN = 1e6  # the charge for failing a test that has no slope


@dataclass(frozen=True, eq=False)
class Terrain:
    """Each pair is for a step, from the state at its start, and then for the state at the very end."""

    time: Expr
    states: Sequence[Expr]
    normals: Sequence[Expr]
    periods: Sequence[Expr]
    stops: bool
    guessed: bool
    step: Sequence[Expr]  # the next states
    action: tuple[Expr, Expr]  # without the normals' own squares
    springs: tuple[Expr, Expr]
    contact: tuple[Expr, Expr]  # the springs of the walls alone
    breach: tuple[Expr, Expr]  # zero where the walls are respected
    scales: Mapping[Expr, Expr]  # params, and the distances whose spread they are to hold

    def given(self, replacements: Mapping[Expr, Expr]) -> "Terrain":
        sums = {name: tuple(substitute_all(getattr(self, name), replacements)) for name in SUMS}
        scales = {scale: substitute(distance, replacements) for scale, distance in self.scales.items()}
        return replace(self, step=substitute_all(self.step, replacements), scales=scales, **sums)  # type: ignore[arg-type]


def terrain(step: Step, cost: Cost, controls: Mapping[Expr, Expr]) -> Terrain:
    """The action is cost/TEMPERATURE. The walls and the stop are the model's."""
    model, time = step.model, step.model.time.symbol
    builder = _Builder(step)
    active = apply("lt", MIDDLE, FINISH) if model.stop else ONE
    end = FINISH if model.stop else END
    stopped = apply("lt", FINISH, model.time.end) if model.stop else ZERO

    always, instants, lastly = builder.requirements(cost)

    def timed(pairs: Sequence[tuple[Expr, Expr]]) -> Expr:
        return apply("add", ZERO, *(where(apply("eq", time, when), value, ZERO) for when, value in pairs))

    def both(running: Expr, terminal: Expr, waypoints: Sequence[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
        marks = timed(waypoints)
        return where(active, running + marks, ZERO), substitute(terminal + marks, {time: end})

    def springs(clearance: float, exact: Expr) -> tuple[Expr, Expr]:
        def spring(condition: Expr, clearance: float = clearance) -> Expr:
            return builder.spring(condition, clearance, exact)

        running = spring(at_middle(time, combine("and", always)))
        terminal = spring(combine("and", lastly))
        if model.stop:
            running += spring(negated(model.stop.condition), _TRESPASS)
            terminal += where(stopped, spring(model.stop.condition), ZERO)
        # A path leans on a wall for the time in which the noise carries it one softness.
        share = DT / (DURATION * SOFTNESS**2)
        return both(running * share, terminal, [(when, spring(test)) for when, test in instants])

    guide = springs(_CLEARANCE, apply("max", 1 / SOFTNESS**2, DURATION / (3 * DT)))
    pull = builder.pull(controls)
    return Terrain(
        time=time,
        states=model.x,
        normals=step.normals,
        periods=periods(model),
        stops=model.stop is not None,
        guessed=pull is not ZERO,
        step=[where(active, step.end[x], x) for x in model.x],
        action=both(
            builder.bounded(cost.running) / TEMPERATURE * DT,
            builder.bounded(cost.terminal) / TEMPERATURE,
            [(when, builder.bounded(charge) / TEMPERATURE) for when, charge in cost.waypoints.items()],
        ),
        springs=(guide[0] + PULL * DT / DURATION * pull, guide[1]),
        contact=springs(_CLEARANCE, ZERO),
        breach=springs(0, ZERO),
        scales={scale: distance for distance, scale in builder.scales.items()},
    )


def downhill(step: Step, cost: Cost) -> list[Expr]:
    """The push that would be best if all later steps pushed the same way, and only the end counted.

    It is one step of Newton's method along the gradient. Unlike a gain, it follows a curved valley, and
    leads to whichever of many equal minima is nearest.
    """
    model, builder = step.model, _Builder(step, scaled=False)
    if model.stop:
        return []
    always, _, lastly = builder.requirements(cost)
    walls = builder.spring(combine("and", [ONE, *(test for test in lastly if test not in always)]), 0, ONE)
    at_end = {model.time.symbol: model.time.end, SOFTNESS: ONE}
    charges = {ONE: builder.bounded(cost.terminal) / TEMPERATURE, ZERO: walls}
    pushes = [
        _newton(step, substitute(c, at_end), price) for price, c in charges.items() if c.mentions("state")
    ]
    return [apply("add", *parts) for parts in zip(*pushes, strict=True)]


def _newton(step: Step, charge: Expr, price: Expr) -> list[Expr]:
    """`price` is that of pushing. Beside a wall it is nothing."""
    model = step.model
    slopes = {z: -derivative(along(charge, step.moves), z) for z in step.normals}
    moves = {x: along(move, slopes) for x, move in step.moves.items()}
    curvature = apply("max", along(along(charge, _frozen(moves)), _frozen(moves)), 0)
    curvature = substitute(curvature, {stand_in: moves[x] for x, stand_in in _frozen(moves).items()})
    squared = apply("add", *(inner(slope, slope) for slope in slopes.values()))
    left = (model.time.end - model.time.symbol) / DT
    length = where(apply("lt", 0, squared), 1 / (price + left * curvature / squared), ZERO)
    return [slope * length for slope in slopes.values()]


def _frozen(moves: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Stand-ins for a direction, so that it is not differentiated too."""
    return {x: symbol(f"direction {x.name}", "auxiliary", x.shape) for x in moves}


class _Builder:
    def __init__(self, step: Step, *, scaled: bool = True) -> None:
        self.model, self._scaled = step.model, scaled
        self.scales: dict[Expr, Expr] = {}

    def requirements(self, cost: Cost) -> tuple[list[Expr], list[tuple[Expr, Expr]], list[Expr]]:
        """What must hold: all along, at some times, and at the end."""
        model = self.model
        always = [c.condition for c in model.constraints if not c.once]
        always += [*(inside_bounds(model, state) for state in model.states), self.finite(cost.running)]
        instants = [(when, self.finite(charge)) for when, charge in cost.waypoints.items()]
        lastly = [self.finite(cost.terminal), *always]
        for parts in (split(clause) for c in model.constraints if c.once for clause in clauses(c)):
            instants += parts.waypoints.items()
            if parts.rest is ZERO and parts.running is ZERO:
                instants += [(model.time.start, parts.initial)] if parts.initial is not ZERO else []
                lastly += [parts.terminal] if parts.terminal is not ZERO else []
        return always, instants, lastly

    def finite(self, cost: Expr) -> Expr:
        return negated(infinite(self.model, cost))

    def bounded(self, cost: Expr) -> Expr:
        """Zero where it is a wall."""
        return where(infinite(self.model, cost), ZERO, cost)

    def scaled(self, distance: Expr) -> Expr:
        if not self._scaled:
            return distance
        return distance / self.scales.setdefault(distance, symbol(f"route scale {len(self.scales)}", "param"))

    def pull(self, controls: Mapping[Expr, Expr]) -> Expr:
        def squared(value: Expr, guess: Expr) -> Expr:
            return self.scaled(where(apply("eq", guess, guess), value - guess, ZERO)) ** 2

        guesses = [(controls.get(s, s), guess) for s, guess in self.model.guesses.items()]
        return apply("add", ZERO, *(reduce_all("sum", elementwise(squared, *pair)) for pair in guesses))

    def spring(self, condition: Expr, clearance: float, exact: Expr) -> Expr:
        """The energy of the springs. That of an equality has the stiffness `exact`."""

        def parts(e: Expr) -> Sequence[Expr]:
            if not e.mentions("state"):
                return ()
            if e.op == "not" and (inner := opened(e.args[0])).op in ("and", "or", "all", "any", "not"):
                return (inner.args[0] if inner.op == "not" else negated(inner),)
            if opened(e) is not e:
                return (opened(e),)
            return e.args[1:] if e.op == "where" else e.args if e.op in ("and", "or", "all", "any") else ()

        below: dict[Expr, Sequence[Expr]] = {}
        energy: dict[Expr, Expr] = {}
        for e in postorder(condition, children=lambda e: below.setdefault(e, parts(e))):
            inner = [energy[part] for part in below[e]]
            if not inner:
                energy[e] = self._atom(e, clearance, exact)
            elif e.op in ("all", "any"):
                energy[e] = reduce("sum" if e.op == "all" else "least", e.bound, inner[0])
            elif e.op == "where":
                energy[e] = where(e.args[0], *inner)
            else:
                energy[e] = combine("min" if e.op == "or" else "add", inner)
        return energy[condition]

    def _atom(self, test: Expr, clearance: float, exact: Expr) -> Expr:
        denied = test.op == "not"
        plain = opened(test.args[0]) if denied else test
        if plain.op in ("lt", "le", "eq", "ne"):
            room = plain.args[1] - plain.args[0]
            if along(room, {x: x for x in self.model.x}) is not ZERO:
                if plain.op in ("lt", "le"):
                    short = clearance - self.scaled(room) * (-1 if denied else 1) / SOFTNESS
                    return where(apply("lt", 0, short), short**2 / 2, ZERO)
                if (plain.op == "ne") != denied:
                    return ZERO
                nearest = combine("min", [self.scaled(miss) ** 2 for miss in misses(self.model, plain)])
                return exact * nearest / 2
        return where(test, ZERO, _BROKEN)

"""What is legal but seldom meant."""

from collections.abc import Iterator

import numpy as np

from ocdsl.derive.probes import probes
from ocdsl.derive.structure import active_noises, cost
from ocdsl.model.functionals import discounted, split
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model, State
from ocdsl_grammar import Diagnostic

_SEAMS_TRIED = 20  # elements of one periodic state


@np.errstate(over="ignore", invalid="ignore")
def warnings(model: Model) -> list[Diagnostic]:
    found = [*_undiscounted_end(model), *_noisy_walls(model), *_seams(model), *_idle_choices(model)]
    return sorted(found, key=lambda warning: warning.span)


def _undiscounted_end(model: Model) -> Iterator[Diagnostic]:
    if model.objective and (discount := discounted(model, cost(model).running)):
        for term in model.objective.terms:
            terminal, end = split(term.value).terminal, model.time.end
            # Such as exp(-rho*T) * final(…), with T or rho by name.
            scaled = any(part.symbols and part.symbols <= terminal.symbols for part in (end, discount[0]))
            if terminal is not ZERO and model.time.symbol not in terminal.symbols and not scaled:
                message = "the running cost is discounted, but this end cost is not"
                yield Diagnostic(
                    term.span, message, "if it should be, write the factor inside final(…)", "warning"
                )


def _noisy_walls(model: Model) -> Iterator[Diagnostic]:
    noises = {noise.symbol for noise in active_noises(model)}
    for state in model.states:
        driven = any(noises & (d.diffusion.symbols | d.rate.symbols) for d in state.dynamics)
        declared = state.span.covers(state.set.span)  # a `require` is plainly meant as a wall
        walled = declared and state.set.real and model.bounded(state) and not state.boundary
        if driven and walled and not _fades_at_walls(model, state):
            message = f"noise drives '{state.name}', and a path that leaves this set costs infinity"
            fix = "add 'reflecting' or 'periodic', or use 'domain' if it only says where to look"
            yield Diagnostic(state.set.span, message, fix, "warning")


def _fades_at_walls(model: Model, state: State) -> bool:
    """Whether its Wiener noise is zero at each finite bound, as that of wealth is at 0."""
    if model.time.discrete or state.shape or model.unknowns:
        return False
    rng, point = np.random.default_rng(0), probes(model)
    point |= {noise: rng.standard_normal(noise.shape) for noise in model.w}
    walls = [wall for wall in map(model.value, (state.set.lower, state.set.upper)) if np.isfinite(wall)]
    sides = [model.at(point | {state.symbol: wall}) for wall in walls]
    return not any(at(dynamics.diffusion).any() for at in sides for dynamics in state.dynamics)


def _seams(model: Model) -> Iterator[Diagnostic]:
    for state in model.states:
        if state.boundary == "periodic" and state.set.real and model.objective and _cost_jumps(model, state):
            message = f"the cost jumps where the periodic state '{state.name}' wraps round"
            yield Diagnostic(model.objective.span, message, "write it with cos, sin or wrap", "warning")


def _cost_jumps(model: Model, state: State) -> bool:
    parts, point = cost(model), probes(model)
    costs = [parts.running, parts.average, parts.terminal, *parts.waypoints.values()]
    costs = [c for c in costs if state.symbol in c.symbols and not c.whole]
    point |= {random.symbol: np.ones(random.symbol.shape) for random in (*model.noises, *model.unknowns)}
    lower, upper = model.value(state.set.lower), model.value(state.set.upper)
    for k in list(np.ndindex(*np.minimum(state.shape, _SEAMS_TRIED).astype(int)))[:_SEAMS_TRIED]:
        nudge, values = 1e-9 * (upper[k] - lower[k]), []
        for side in (lower[k] + nudge, upper[k] - nudge):
            moved = point[state.symbol].copy()
            moved[:, *k] = side
            at = model.at(point | {state.symbol: moved})
            values.append(np.array([at(c) for c in costs]))
        usual = np.nan_to_num(abs(np.array([model.at(point)(c) for c in costs])), posinf=0)
        with np.errstate(invalid="ignore"):
            if (abs(values[0] - values[1]) > 1e-6 * (usual + abs(values[0])) + 1e-12).any():
                return True
    return False


def _idle_choices(model: Model) -> Iterator[Diagnostic]:
    used = {symbol for expr in model.expressions for symbol in expr.symbols}
    spans = {c.symbol: c.span for c in model.controls} | {n.symbol: n.span for n in model.noises}
    for symbol in spans.keys() - used:
        yield Diagnostic(spans[symbol], f"'{symbol.name}' has no effect", "use it, or remove it", "warning")

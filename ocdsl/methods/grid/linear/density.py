"""The Fokker-Planck equation forward, and the Kolmogorov equation backward."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import erfc, logsumexp

from ocdsl.derive.structure import Feature, Unfit, admit, cost, features
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.closed_loop import Policy
from ocdsl.methods.grid.domain import lattice_for, limits
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion
from ocdsl.methods.grid.linear.march import BLURS, March, extrapolated
from ocdsl.methods.grid.linear.motion import cell_mean, slope
from ocdsl.methods.grid.linear.scope import SHARED, passive_diffusion
from ocdsl.methods.method import Progress, Run
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import element_name, flatten, size
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.model.rewrites import minimizing
from ocdsl.results.density import Density
from ocdsl.results.solution import SolveError
from ocdsl.results.tables import GridPolicy

_SNAPSHOTS = 21
# By the number of states. Refining stops once past `_MOST_CELLS`, or `_DEAR_CELLS` if a solve is dear.
_FIRST_CELLS = {1: 160, 2: 40, 3: 20, 4: 12}
_MOST_CELLS, _DEAR_CELLS = {1: 2000, 2: 120, 3: 30, 4: 20}, {1: 1000, 2: 60, 3: 30, 4: 20}
_MOST_POINTS = 20_001  # an axis: there are as many time steps
_MOST_BYTES = 4e9
_MOST_WIDENINGS = {1: 5, 2: 3, 3: 2, 4: 1}
_TOL = 1e-3
_EDGE = {1: 1e-6, 2: 1e-4, 3: 1e-3, 4: 3e-3}  # the share of the mass that an open end may hold
# These change the best control, and not how paths move under a given one.
_IDLE = (
    Feature.NO_OBJECTIVE,
    Feature.NO_CONTROL,
    Feature.BOUNDED_CONTROL,
    Feature.FINITE_CONTROL,
    Feature.VARIANCE,
    Feature.RISK,
    Feature.NOT_ADDITIVE,
    Feature.AVERAGE,
)


def density(
    model: Model,
    *,
    backward: bool = False,
    killed: bool = False,
    policy: Policy | None = None,
    points: int | None = None,
    progress: Progress = Run.progress,
) -> Density:
    """Raises Unfit for a problem that it cannot honour."""
    diffusion = _diffusion(model, killed, policy)
    count = size(model.x)
    dear = backward or not diffusion.steady  # a wider grid, or a new matrix at every step
    most = (_DEAR_CELLS if dear else _MOST_CELLS)[count]
    if points is not None:
        _refuse_size(points, count, backward)
    tick = functools.partial(progress, "following the density", 0, None)
    with np.errstate(all="ignore"):
        lattice = _placed(diffusion, tick)
        lattice = lattice.with_cells(_FIRST_CELLS[count] if points is None else (points - 1) // 2)
        solve = _backward if backward else _forward
        coarse = solve(diffusion, lattice, tick)
        while True:
            lattice = lattice.refined() if points is None else lattice.with_cells(points - 1)
            fine = solve(diffusion, lattice, tick)
            error = fine.distance(coarse) + fine.error
            if points or error <= _TOL or lattice.cells.max() > most:
                return replace(fine, error=error)
            coarse = fine


def _refuse_size(points: int, count: int, backward: bool) -> None:
    solved = points * (1.5 ** _MOST_WIDENINGS[count] if backward else 1)
    need = 8 * _SNAPSHOTS * (5 if backward else 10 + 2 * count) * float(solved) ** count
    if need > _MOST_BYTES:
        raise ProblemError(
            f"{points} points an axis need {need / 1e9:.3g} GB, of {_MOST_BYTES / 1e9:.0f} allowed; "
            "give fewer, or simulate"
        )
    if not 17 <= points <= _MOST_POINTS:
        raise ProblemError(f"points must be from 17 to {_MOST_POINTS}, not {points}")


def _diffusion(model: Model, killed: bool, policy: Policy | None) -> Diffusion:
    if killed and policy:
        raise ProblemError("a density is either killed or under a policy, not both")
    if model.endless:
        raise Unfit(model.time.span, "the horizon is infinite; give it an end to follow the density to")
    admit(model, *SHARED, *_IDLE)
    if Feature.NOISE not in features(model):
        raise Unfit(model.time.span, "there is no noise, so the state has no density")
    for state in model.states:
        if (
            state.start
            and not isinstance(state.start, Expr)
            and state.start.name not in ("normal", "uniform")
        ):
            raise Unfit(state.start.span, f"the start of '{state.name}' is neither normal nor uniform")
    if not (killed or policy) and any(
        not u.set.real or (model.value(u.set.lower) > 0).any() or (model.value(u.set.upper) < 0).any()
        for u in model.controls
    ):
        raise Unfit(model.controls[0].span, "a control cannot be left at zero; follow a policy instead")
    if killed:
        admit(model, *SHARED)
        diffusion = passive_diffusion(minimizing(model), 1 / linearly_solvable(minimizing(model)).temperature)
    else:
        diffusion = Diffusion(
            model, [state.dynamics[0].rate for state in model.states], policy and _held(policy)
        )
    diffusion.admit()
    return diffusion


def _held(policy: Policy) -> Policy:
    """A policy from a grid, without its warning: the lattice reaches further, to hardly any mass."""
    feedback = getattr(getattr(policy, "__self__", None), "feedback", None)
    if isinstance(feedback, GridPolicy):
        return feedback.unflagged
    return policy


def _placed(diffusion: Diffusion, tick: Callable[[], None]) -> Lattice:
    """Round the paths, and wider until its open ends hold no mass."""
    model = replace(diffusion.model, objective=None)
    lattice = lattice_for(model, _FIRST_CELLS[size(model.x)] + 1, diffusion.policy)
    for _ in range(12):
        logs = March(diffusion, lattice, 1, tick).forward(_times(diffusion), _start(diffusion, lattice, 1))
        shares = np.exp(logs - logsumexp(logs, axis=1, keepdims=True)).reshape(-1, *lattice.counts)
        held = [
            [shares.take(end, k + 1).reshape(len(logs), -1).sum(axis=1) for k in range(len(lattice.counts))]
            for end in (0, -1)
        ]
        crowded = (np.array(held) > _EDGE[len(lattice.counts)]).any(axis=2)
        wider = lattice.widened(*np.where(crowded, limits(model), [lattice.lower, lattice.upper]))
        if (wider.cells <= lattice.cells).all():
            return lattice
        lattice = wider.with_cells(lattice.cells)
    raise SolveError("not converged", "the density spreads beyond every grid that was tried")


def _times(diffusion: Diffusion) -> Array:
    return np.linspace(*diffusion.span, _SNAPSHOTS)


def _volumes(lattice: Lattice) -> Array:
    """Of each point's cell."""
    ends = (lattice.points == lattice.lower) | (lattice.points == lattice.upper)
    volumes: Array = (lattice.spacing / (1 + (ends & ~lattice.periodic))).prod(axis=1)
    return volumes


def _start(diffusion: Diffusion, lattice: Lattice, blur: int) -> Array:
    """The logarithm of each point's share of the start, which is smoothed over about one cell."""
    laws: list[tuple[str, float, float]] = []
    for state in diffusion.model.states:
        law = state.start
        assert law is not None
        name, parts = ("normal", [law, law * 0]) if isinstance(law, Expr) else (law.name, law.arguments)
        first, second = (np.broadcast_to(diffusion.model.value(part), state.shape).ravel() for part in parts)
        laws += [(name, a, b) for a, b in zip(first, second, strict=True)]
    logs = np.log(_volumes(lattice))
    for k, (name, a, b) in enumerate(laws):
        x, low, high = lattice.points[:, k], lattice.lower[k], lattice.upper[k]
        images = [x, x - high + low, x + high - low] if lattice.periodic[k] else [x]
        images += [
            2 * e - x for e, kind in zip((low, high), lattice.ends[k], strict=True) if kind == "reflecting"
        ]
        y, variance = np.array(images), 0.7 * blur * lattice.spacing[k] ** 2
        if name == "normal":
            logs += logsumexp(-((y - a) ** 2) / (2 * (b**2 + variance)), axis=0)
        else:
            near, far = (
                (abs(y - (a + b) / 2) + side * (b - a) / 2) / np.sqrt(2 * variance) for side in (-1, 1)
            )
            logs += np.log((erfc(near) - erfc(far)).sum(axis=0))
    logs -= logsumexp(logs)
    return np.where(logs > -100, logs, -np.inf)


def _forward(diffusion: Diffusion, lattice: Lattice, tick: Callable[[], None]) -> Density:
    t, x = _times(diffusion), lattice.points
    runs = np.array(
        [March(diffusion, lattice, blur, tick).forward(t, _start(diffusion, lattice, blur)) for blur in BLURS]
    )
    totals = logsumexp(runs, axis=2, keepdims=True)
    shares = np.exp(runs - totals)
    means = shares @ x
    centre = x.mean(axis=0)
    variances = shares @ (x - centre) ** 2 - (means - centre) ** 2
    # Where the finer chain has less, extrapolating logarithms keeps the density positive.
    fine, coarse = shares
    share = np.where(fine < coarse, fine * (fine / coarse), 2 * fine - coarse)
    mass = np.exp(extrapolated(*totals[..., 0]))
    values = share / share.sum(axis=1, keepdims=True) / _volumes(lattice)
    values = np.nan_to_num(values * (1 if diffusion.coldness else mass[:, None]))
    drifts = [_backward_drift(diffusion, lattice, *snapshot) for snapshot in zip(t, values, strict=True)]
    return Density(
        kind="killed" if diffusion.coldness else "controlled" if diffusion.policy else "uncontrolled",
        t=t,
        axes=_axes(diffusion.model, lattice),
        values=values.reshape(len(t), *lattice.counts),
        mass=mass,
        mean=2 * means[0] - means[1],
        sd=np.sqrt(np.maximum(2 * variances[0] - variances[1], 0)),
        backward_drift=np.array(drifts),
    )


def _backward_drift(diffusion: Diffusion, lattice: Lattice, t: float, values: Array) -> Array:
    """f − ∇·a − a ∇log ρ, with a the covariance of the noise."""
    at, count = diffusion.at(t, lattice.points), len(lattice.counts)
    covariance = diffusion.covariance(at).reshape(*lattice.counts, count, count)
    logs = np.where(values > 0, np.log(values), np.nan).reshape(lattice.counts)
    drift = flatten(at, diffusion.drifts).reshape(*lattice.counts, count)
    for k in range(count):
        drift -= (
            slope(covariance[..., k], lattice, k) + covariance[..., k] * slope(logs, lattice, k)[..., None]
        )
    return np.where(np.isnan(logs)[..., None], np.nan, drift)


def _backward(diffusion: Diffusion, lattice: Lattice, tick: Callable[[], None]) -> Density:
    """Paths from a point near an open end leave the lattice, so the equation is solved on a wider one.

    Its error is what the last widening changed.
    """
    most = _MOST_WIDENINGS[len(lattice.counts)]
    wide, found = lattice.widened(*limits(diffusion.model)) if most > 1 else lattice, []
    for widenings in range(max(most, 2)):
        whole = _kolmogorov(diffusion, wide, int(lattice.cells.max()), tick)
        offsets = np.round((lattice.lower - wide.lower) / lattice.spacing).astype(int)
        window = [slice(first, first + count) for first, count in zip(offsets, lattice.counts, strict=True)]
        found.append(replace(whole, axes=_axes(diffusion.model, lattice), values=whole.values[:, *window]))
        if widenings and (change := found[-1].distance(found[-2])) <= _TOL / 4:
            break
        wide = wide.widened(*limits(diffusion.model))
    return replace(found[-1], error=change)


def _kolmogorov(diffusion: Diffusion, lattice: Lattice, pairs: int, tick: Callable[[], None]) -> Density:
    model, t = diffusion.model, _times(diffusion)
    kind, floor = "desirability", 0.0
    finals: list[Array | None] = [None, None]
    if not diffusion.coldness:
        required = Requirements(model)
        if required.waypoints or required.initial is not ZERO:
            span = features(model)[Feature.ONCE_CONSTRAINT][0]
            raise Unfit(span, "something is required before the end; only the killed equation honours that")
        if model.stop:
            raise Unfit(model.stop.span, "the process can stop early; only the killed equation honours that")
        terminal = cost(model).terminal
        diffusion = replace(diffusion, targets=required.targets)
        if required.terminal is not ZERO:
            kind = "arrival"
            finals = [March(diffusion, lattice, b, tick).weight(required.terminal, t[-1]) for b in BLURS]
        elif terminal is not ZERO:
            if found := features(model).keys() & {Feature.BOUNDED_STATE, Feature.PATH_CONSTRAINT}:
                raise Unfit(features(model)[found.pop()][0], "a path that breaks this has no final term")
            sign = -1 if model.objective and model.objective.maximize else 1
            ends = sign * cell_mean(diffusion, lattice, terminal, t[-1])
            kind, floor = "expectation", float(ends.min())
            finals = [np.log(ends - floor)] * 2
        else:
            kind = "return"
            finals = [_start(diffusion, lattice, blur) - np.log(_volumes(lattice)) for blur in BLURS]
    fine, coarse = (
        March(diffusion, lattice, blur, tick, pairs).backward(t, final)
        for blur, final in zip(BLURS, finals, strict=True)
    )
    values = floor + np.exp(extrapolated(fine, coarse))
    return Density(kind, t, _axes(model, lattice), values.reshape(len(t), *lattice.counts))


def _axes(model: Model, lattice: Lattice) -> dict[str, Array]:
    return {element_name(model.x, k): axis for k, axis in enumerate(lattice.axes)}

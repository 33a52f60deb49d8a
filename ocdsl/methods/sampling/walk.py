"""ψ at all states, from one long uncontrolled walk.

If nothing depends on time, each stretch of the walk is a path from wherever it began. So ψ in a bin is the
mean of exp(-cost/λ) over the stretches that begin there. The walk is cut into legs that run side by side.
They are independent, so their scatter gives the error, however much their stretches overlap.
"""

import math

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.grid.domain import lattice_over, reach
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.diffusion import Diffusion, diffusion
from ocdsl.methods.sampling.ledger import Ledger
from ocdsl.methods.sampling.process import DT, TINY, clock
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.stretches import LANES, NOTHING, WalkKernel
from ocdsl.methods.simulation.policies import simulate
from ocdsl.model.arrays import broadcast, inner
from ocdsl.model.calculus import derivative
from ocdsl.model.errors import ProblemError
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import ZERO, apply, substitute, substitute_all, symbol
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.tables import GridPolicy, GridValue
from ocdsl_codegen import compile_kernel

_LEGS, _STEPS, _MOST_AGES = 64, 128, 32  # steps over the horizon; the times at which ψ is kept
_POINTS = {1: 51, 2: 25, 3: 11, 4: 7}  # by the number of states
_MOST_BINS, _MOST_WALK = 2**14, 10**10
_STARTS = 1024  # of a random start
_COLLAPSED = 0.3  # the relative error of ψ


def _admit(built: Diffusion) -> Ledger:
    model = built.model
    assert model.objective is not None
    cost, time = linearly_solvable(model).cost, model.time.symbol
    if model.endless:
        raise Unfit(model.time.span, "a walk needs a finite horizon")
    if size(model.x) not in _POINTS:
        raise Unfit(model.states[0].span, f"a walk fills bins, and so takes at most {max(_POINTS)} states")
    for target in built.targets:
        raise Unfit(target.span, "a walk never meets an exact target; give it a width")
    laws = [(argument, noise.span) for noise in model.noises for argument in noise.law.arguments]
    moves = [(e, d.span) for state in model.states for d in state.dynamics for e in (d.rate, d.diffusion)]
    tests = [(part.condition, part.span) for part in (*model.constraints, model.stop) if part]
    for expr, span in (*laws, *moves, *tests, (model.objective.value, model.objective.span)):
        if time in expr.symbols or any(f.op in ("at", "initial") for f in functionals(expr)):
            raise Unfit(span, "a walk needs a problem that is the same at all times")
    return Ledger(built.step, [cost])


class _Walk:
    """Tables have the legs or the ages first, and then an axis for each state."""

    def __init__(self, built: Diffusion, options: Options, run: Run) -> None:
        model = self.model = built.model
        self.built, self.options, self.run = built, options, run
        self._kernel = WalkKernel(_admit(built), np.dtype(options.precision))
        points = options.points or _POINTS[size(model.x)]
        if points ** size(model.x) > _MOST_BINS:
            raise ProblemError(
                f"the option 'points' cannot be {points}: a walk has at most {_MOST_BINS:,} bins"
            )
        self._compiled = compile_kernel(self._kernel.kernel)
        lattice = lattice_over(model, points, reach(model, None))
        self.shape, self.periodic = (points,) * size(model.x), lattice.periodic
        self.frame = (lattice.lower, lattice.upper, lattice.periodic.astype(float))
        self.spacing = (lattice.upper - lattice.lower) / (points - ~lattice.periodic)
        self.ages = min(_MOST_AGES, math.ceil((options.steps or _STEPS) / 2))
        self.pairs = math.ceil((options.steps or _STEPS) / 2 / self.ages)
        first, last = (float(model.value(t)) for t in (model.time.start, model.time.end))
        self.times = np.linspace(first, last, self.ages + 1)
        self.starts = starts(model, run.seed, _STARTS if Feature.RANDOM_START in features(model) else 1)
        self.undefined = 0
        # The weighted mean of the normals is the way that they move the state, times the slope of log ψ.
        self._slopes = [symbol(f"slope {x.name}", "auxiliary", x.shape) for x in model.x]
        rise = apply(
            "add", *(inner(g, built.step.moves[x]) for g, x in zip(self._slopes, model.x, strict=True))
        )
        still = {z: broadcast(ZERO, z.shape) for z in built.step.normals}
        self._controls = substitute_all(
            built.controls, {z: substitute(derivative(rise, z), still) for z in still}
        )

    def walked(self, *, doubled: bool) -> tuple[Array, Array]:
        """By leg: the visits to each bin, and by age too, the logarithm of the sum of their weights."""
        assert self.options.walk is not None
        self.run.progress("walking", int(doubled), 2)
        kernel, bins = self._kernel, math.prod(self.shape)
        step = (self.times[1] - self.times[0]) / self.pairs / (2 - doubled)
        params = {**self.built.params, TINY: np.sqrt(np.finfo(kernel.real).eps)}
        row = clock(self.model.time.symbol, self.times[:1], self.times[:1] + step)
        visits, logs = np.zeros((_LEGS, *self.shape)), np.full((_LEGS, self.ages + 1, *self.shape), NOTHING)
        undefined = np.zeros(_LEGS)
        arguments = kernel.lowering.arguments(Evaluator(params), Evaluator({**params, **row})) | {
            **dict.fromkeys(("actions", "origins", "ended"), self.ages + 1),
            "ages": self.ages,
            "bins": bins,
            "pairs": self.pairs,
            "doubled": doubled,
            "seed": self.run.seed,
            "blocks": math.ceil(self.options.walk / (_LEGS * 2 * self.pairs)),
            "starts": np.resize(self.starts, (_LEGS, self.starts.shape[1])),
            "frame": np.column_stack([self.frame[0], 1 / self.spacing, self.shape, self.periodic]),
            "visits": visits,
            "logs": logs,
            "undefined": undefined,
        }
        self._compiled(_LEGS // LANES, arguments, self.options.threads)
        self.undefined += int(undefined.sum())
        return visits, np.where(logs > NOTHING, logs, -np.inf)

    def slopes(self, log_psi: Array) -> Array:
        """On a last axis. Beside a bin with no figure it is one-sided, and between two it is zero."""
        found = []
        for k, axis in enumerate(range(-len(self.shape), 0)):
            ahead = (np.roll(log_psi, -1, axis) - log_psi) / self.spacing[k]
            if not self.periodic[k]:
                np.moveaxis(ahead, axis, 0)[-1] = np.nan
            sides = np.array([ahead, np.roll(ahead, 1, axis)])
            known = np.isfinite(sides)
            found.append(np.where(known, sides, 0).sum(axis=0) / known.sum(axis=0).clip(1))
        return np.stack(found, axis=-1)

    def controls(self, x: Array, slopes: Array) -> Array:
        point = {self.model.time.symbol: self.times[0], DT: 1.0, **unflatten(self.model.x, x)}
        return flatten(
            Evaluator({**self.built.params, **point, **unflatten(self._slopes, slopes)}), self._controls
        )

    def figures(self, log_psi: Array) -> Array:
        """log ψ and the flat control at the start, from the table for the whole horizon."""
        t = np.zeros(len(self.starts))
        table = np.concatenate([log_psi[..., None], self.slopes(log_psi)], axis=-1)
        there = GridValue(t[:1], *self.frame, table[None]).interpolated(t, self.starts, 4)
        return np.append(there[:, 0].mean(), self.controls(self.starts, there[:, 1:]).mean(axis=0))

    def policy(self, log_psi: Array) -> GridPolicy:
        x = self.frame[0] + self.spacing * np.moveaxis(np.indices(self.shape), 0, -1).reshape(
            -1, len(self.shape)
        )
        controls = [self.controls(x, slopes.reshape(x.shape)) for slopes in self.slopes(log_psi)]
        entries = np.nan_to_num(np.reshape(controls, (*log_psi.shape, -1)), posinf=0, neginf=0)
        return GridPolicy(self.times, *self.frame, entries, np.array(1.0))

    def blurred(self, logs: Array) -> Array:
        """A table of logarithms, smoothed six times as much as its bins have smoothed it."""
        for axis, periodic in enumerate(self.periodic):
            places = np.arange(self.shape[axis])
            sides = (
                np.take(logs, places + s, axis, mode="wrap" if periodic else "clip") for s in (-1, 0, 0, 1)
            )
            logs = np.logaddexp.reduce(list(sides))
        return logs


@np.errstate(all="ignore")
def solve(model: Model, options: Options, run: Run) -> Solution:
    assert options.walk is not None
    if options.samples or options.walk > _MOST_WALK or (options.steps or 0) > options.walk:
        raise ProblemError(
            f"'walk' stands in for 'samples'; give it alone, from 'steps' up to {_MOST_WALK:g}"
        )
    if options.device != "cpu":
        raise ProblemError("a walk is too few paths for a GPU; leave out 'walk' or 'device'")
    built = diffusion(model)
    walk = _Walk(built, options, run)
    visits, logs = walk.walked(doubled=False)
    counts, sums = np.log(visits.sum(axis=0)), np.logaddexp.reduce(logs)
    log_psi = (sums - counts)[::-1]
    figures = walk.figures(log_psi[0])

    def pooled(visits: Array, logs: Array) -> Array:
        return walk.figures(np.logaddexp.reduce(logs[:, -1]) - np.log(visits.sum(axis=0)))

    others = [np.arange(_LEGS) != leg for leg in range(_LEGS)]  # a jackknife
    noise = np.std([pooled(visits[rest], logs[rest, -1:]) for rest in others], axis=0) * math.sqrt(_LEGS - 1)
    if not noise[0] < _COLLAPSED:
        message = "too few stretches of the walk from the start have any weight; give a longer walk, or none"
        raise SolveError("weights collapsed", message)
    step_bias = abs(pooled(*walk.walked(doubled=True)) - figures) * (2.5 if built.rough else 1)
    bin_bias = abs(walk.figures(walk.blurred(sums[-1]) - walk.blurred(counts)) - figures)
    bin_bias[0] /= 6  # the control's slope is a difference of neighbours, which blurs as much again
    errors = np.sqrt(noise**2 + step_bias**2 + bin_bias**2)
    scale, constant = abs(built.temperature), float(built.constants.sum())
    value, error = constant - built.temperature * figures[0], scale * errors[0]
    policy = walk.policy(log_psi)
    runs = simulate(model, policy, seed=run.seed, threads=options.threads)
    unseen = float(np.isinf(counts).mean())
    notes = [f"The walk never reached {unseen:.0%} of the bins; the value there is NaN."] * (unseen > 0)
    notes += [f"The walk came to NaN {walk.undefined:,} times, which count for no weight."] * bool(
        walk.undefined
    )
    solution = Solution(
        objective=value,
        error=error,
        t=runs.t,
        trajectory=runs.trajectory,
        control={u.name: v for u, v in unflatten(model.u, figures[1:]).items()},
        control_error={u.name: v for u, v in unflatten(model.u, errors[1:]).items()},
        terms={" + ".join(runs.terms): value},
        sd=runs.sd,
        feedback=policy,
        cost_to_go=GridValue(walk.times, *walk.frame, constant - built.temperature * log_psi),
        diagnostics={
            "lambda": built.noisiness,
            "walk": options.walk,
            "steps": 2 * walk.pairs * walk.ages,
            "points": walk.shape[0],
            "standard_error": float(scale * noise[0]),
            "step_bias": float(scale * step_bias[0]),
            "bin_bias": float(scale * bin_bias[0]),
            **runs.figures,
        },
        notes=tuple(notes),
    )
    if not error <= (options.tol or math.inf) * max(abs(value), scale):
        raise SolveError(
            "not converged", f"the error is {error:.2g}; give a longer walk or more steps", solution
        )
    return solution

"""An agent's path as a function of its noise, which is constant over each step. It runs in a kernel."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ocdsl.derive.parts.tracing import Ints
from ocdsl.lowering.kernel import Lowering, Window, laid_out
from ocdsl.methods.agents.coordination.motion import Motion, gradient
from ocdsl.model.arrays import sum_of_products
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO, substitute_all, symbol
from ocdsl_codegen import F64, I32, Compiled, Kernel, Value, compile_kernel, select

_LANES = 8
_RULE = ((1 / 6, 0.0), (1 / 3, 0.5), (1 / 3, 0.5), (1 / 6, 1.0))  # Runge-Kutta: weights and reaches
_NUDGE = 1e-9  # of a step: a switch at either end is seen from inside


class Trip(NamedTuple):
    """Where the members are, and the steps that are left."""

    x: Array
    start: float
    end: float
    steps: int
    substeps: int

    @property
    def step(self) -> float:
        return (self.end - self.start) / self.steps


class Flights:
    def __init__(self, motion: Motion) -> None:
        self.motion = motion
        model, varying = motion.model, motion.team.kind.varying
        pushes = [symbol(f"push {k}", "auxiliary") for k in range(motion.controls)]
        # Smooth noise gives Stratonovich's integral, so the drift is corrected to give Itô's.
        columns = list(zip(*motion.gain, strict=True))
        rates = [
            drift
            + sum_of_products(row, pushes)
            - sum(map(sum_of_products, (gradient(g, model.x) for g in row), columns), ZERO) / 2
            for drift, row in zip(motion.drift, motion.gain, strict=True)
        ]
        own = {s: symbol(s.name, "auxiliary") for s in varying}
        rates = substitute_all([*rates, motion.potential], own)
        self._run, lowering = _compiled(
            tuple(rates), tuple(model.x), tuple(own.values()), tuple(pushes), model.time.symbol
        )
        self._tables = lowering.arguments(Evaluator(motion.params), Evaluator(motion.params))
        self._own = np.column_stack([np.empty((len(motion.team.targets), 0)), *varying.values()])

    def __call__(self, trip: Trip, members: Ints, noise: Array, *, whole: bool = False) -> Array:
        """The end state and the running cost, for noise of shape (members, any, steps·controls).

        With `whole`, they are given after each step, along a first axis.
        """
        count, width = noise.shape[0] * noise.shape[1], self.motion.states + 1
        ends = np.empty((trip.steps if whole else 1, *noise.shape[:2], width))
        arguments = {
            "starts": np.column_stack([trip.x, self._own])[members].ravel(),
            "noise": np.append(noise, 0.0) if not noise.size else noise.ravel(),
            "ends": ends.reshape(-1),
            "each": noise.shape[1],
            "count": count,
            "stride": count * width * whole,
            "blocks": -(-count // _LANES),
            "start": trip.start,
            "steps": trip.steps,
            "substeps": trip.substeps,
            "h": trip.step / trip.substeps,
            "scale": 1 / math.sqrt(trip.step),
        }
        if count:
            self._run(1, self._tables | arguments)
        return ends if whole else ends[0]


@lru_cache(maxsize=16)
def _compiled(
    rates: tuple[Expr, ...],
    states: tuple[Expr, ...],
    own: tuple[Expr, ...],
    pushes: tuple[Expr, ...],
    time: Expr,
) -> tuple[Compiled, Lowering]:
    k = Kernel("flights", lanes=_LANES)
    lowering, width = Lowering(k, F64), len(rates)
    starts, noise, ends = k.input("starts", F64), k.input("noise", F64), k.output("ends", F64)
    steps, substeps, h = k.scalar("steps", I32), k.scalar("substeps", I32), k.scalar("h", F64)
    stage = lowering.temporary(width)

    def slopes(values: Sequence[Value], known: dict[Expr, Value]) -> list[Value]:
        for position, value in enumerate(values):
            stage[position] = value
        scope = lowering.scope({**{x: place for place, x in laid_out(stage, states)}, **known})
        return [scope(rate) for rate in rates]

    with k.paths(k.scalar("blocks", I32)) as place:
        path = place.astype(I32)
        row = ((path.astype(F64) + 0.5) / k.scalar("each", I32).astype(F64)).astype(I32)
        given = Window(starts, row * (width - 1 + len(own)))
        x = [k.variable(given[n]) for n in range(width - 1)] + [k.variable(k.value(0, F64))]
        known = {s: given[width - 1 + n] for n, s in enumerate(own)}
        with k.loop(steps) as step:
            drawn = Window(noise, (path * steps + step) * len(pushes))
            known |= {push: drawn[n] * k.scalar("scale", F64) for n, push in enumerate(pushes)}
            with k.loop(substeps) as substep:
                t = k.scalar("start", F64) + (step * substeps + substep).astype(F64) * h
                before = after = rate = [v.value for v in x]
                for weight, reach in _RULE:
                    point = (
                        [b + reach * h * r for b, r in zip(before, rate, strict=True)] if reach else before
                    )
                    rate = slopes(point, known | {time: t + min(max(reach, _NUDGE), 1 - _NUDGE) * h})
                    after = [a + weight * h * r for a, r in zip(after, rate, strict=True)]
                for variable, value in zip(x, after, strict=True):
                    variable.value = value
            first = step * k.scalar("stride", I32) + path * width
            for n, variable in enumerate(x):
                ends[select(path < k.scalar("count", I32), first + n, -1)] = variable.value
    return compile_kernel(k), lowering

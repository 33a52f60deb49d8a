"""`rollouts`: many paths of the model, each under controls of its own."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import risk
from ocdsl.methods.export.paths import launch, replaying
from ocdsl.methods.export.subject import Subject
from ocdsl.methods.sampling.mppi.scope import CLOSES, OPENS, Task, summed_costs
from ocdsl.methods.sampling.plant import plant
from ocdsl.model.flat import size
from ocdsl.model.graph import INF, NAN, ZERO, apply, substitute, table, where
from ocdsl.model.model import Model, Param
from ocdsl.model.rewrites import minimizing
from ocdsl_codegen import F64, I32, U64
from ocdsl_codegen.targets.standalone.routine import Routine

_DOC = (
    "Runs each path from the state at time t, under its own controls, which are used as they are, and on its "
    "own draw of the noise. A path's cost is its objective, with the last step as the end. It is infinitely "
    "bad if the path is outside a wall at a step. Requirements on one time or the whole path are not tested."
)


def rollouts(subject: Subject) -> list[Routine]:
    model = _window(subject.model)
    built = plant(model, lasting=True)
    none = np.empty(0)
    timing = Task(model, built, [], {}, none, none, none, None, frozenset()).timing()
    total = apply("add", ZERO, *built.process.outcomes[:-1], *(cost.constant for cost in built.costs))
    broken = apply("eq", substitute(built.ledger.penalty(), built.given), INF)
    cost = where(built.ledger.finite(), subject.sign * where(broken, INF, total), NAN)
    process = built.process.rewritten(timing).rewritten(subject.stand_ins)
    paths = replaying(process, model.u, substitute(cost, subject.stand_ins), subject.machine)

    r, n, m = Routine("rollouts", _DOC), size(model.x), size(model.u)
    t, state = r.number("t"), r.given("state", n)
    controls = r.given("controls", "paths", "steps", m)
    count, steps = r.number("paths", I32), r.number("steps", I32)
    dt = r.value(1, F64) if model.time.discrete else r.number("dt")
    frame, seed = subject.entry(r), r.number("seed", U64, 0)
    arguments = {"states": r.result("states", "paths", "steps + 1", n), "costs": r.result("costs", "paths")}
    r.require((count > 0) & (steps > 0) & (dt > 0), "the paths, the steps and dt must be positive")
    entries = count.astype(F64) * (steps.astype(F64) + 1) * max(n, m)
    r.require(entries < 2.0**31, "an array may have at most 2^31 entries")
    breaks, counts, end = r.local("breaks", 2), r.local("counts", 1, I32), t + steps.astype(F64) * dt
    breaks[0], breaks[1], counts[0] = t, end, steps
    scope = frame.at({OPENS: t, CLOSES: end})
    frame.require(scope, subject.unchanged([]), "a param that decides the kernel's form has changed")
    arguments |= {"start": frame.start(state), "controls": controls, "breaks": breaks, "counts": counts}
    launch(frame, scope, paths, count, {**arguments, "seed": seed, "stretches": 1})
    return [r]


def _window(model: Model) -> Model:
    """Minimising, from OPENS to CLOSES, with only the constraints that hold at every time."""
    attitude = risk(model)
    model = attitude.model if attitude else minimizing(model)
    ends = [
        Param(s, np.array(at), table(np.array(at)), model.time.span)
        for s, at in ((OPENS, 0.0), (CLOSES, 1.0))
    ]
    model = replace(
        model,
        params=(*model.params, *ends),
        time=replace(model.time, start=OPENS, end=CLOSES),
        constraints=tuple(c for c in model.constraints if not c.once),
    )
    return summed_costs(model) if model.objective else model

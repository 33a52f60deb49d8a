"""`cost_to_go`: -λ log E exp(-S/λ) over uncontrolled paths, as `path_integral` has it with no guide."""

import math

from ocdsl.derive.structure import risk
from ocdsl.lowering.kernel import Window
from ocdsl.methods.export.noisiness import FAILURE, noisiness
from ocdsl.methods.export.paths import Total, launch, weighing
from ocdsl.methods.export.stretches import stretches, switches
from ocdsl.methods.export.subject import Frame, Subject
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.diffusion import NEARLY_NEUTRAL, NOISINESS, Diffusion, diffusion
from ocdsl.methods.sampling.process import TEMPERATURE
from ocdsl.methods.sampling.search import Search
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.functionals import split
from ocdsl.model.graph import apply, combine, table, where
from ocdsl.model.model import Model
from ocdsl.model.rewrites import minimizing
from ocdsl_codegen import F64, I32, I64, U64, Value, select
from ocdsl_codegen.targets.standalone.routine import Parameter, Routine

_SAMPLES, _STEPS, _STEPS_A_DOUBLING = 100_000, 200, 100
_TRIAL_SAMPLES, _OUTLASTING = 2**13, 0.01
_LEAST_ESS = 10
_DOC = (
    "The optimal objective from x0 at the problem's first time, by a path integral over uncontrolled paths. "
    "The standard error leaves out the bias of the steps. It is infinite if fewer than ten paths count, and "
    "the value is then not to be trusted. Paths that come to NaN have no weight."
)


def cost_to_go(subject: Subject) -> list[Routine]:
    whole = minimizing(subject.model)
    built = diffusion(whole)
    model, found = built.model, noisiness(built.model)
    assert model.objective is not None
    temperature = _temperature(whole, found.value)
    definitions = found.definitions | {NOISINESS: found.value, TEMPERATURE: temperature}
    corners, doc, going = [model.time.start, model.time.end], _DOC, 0.0
    if model.endless or built.targets:
        trial = _trial(built)
        definitions |= {t.spread: table(trial.setting.params[t.spread]) for t in built.targets}
    if model.endless:
        lengths = [0, *(trial.scale * 2.0**k for k in range(trial.doublings + 3))]
        corners, going = [model.time.start + length for length in lengths], trial.estimate["outcomes"][-1]
        doc += f" The steps grow with the time passed, and paths are cut off after {lengths[-1]:g}."

    r = Routine("cost_to_go", doc)
    x0, present = r.optional("x0", size(model.x))
    frame, samples = subject.entry(r, definitions), r.number("samples", I64, _SAMPLES)
    steps = r.number("steps", I32, max(_STEPS, _STEPS_A_DOUBLING * (len(corners) - 1)))
    seed, value, error = r.number("seed", U64, 0), r.result("value"), r.result("standard_error")
    r.require((samples > 1) & (samples <= 2**34), "samples must be from 2 to 2^34")
    r.require((steps > 0) & (steps <= 2**24), "steps must be from 1 to 2^24")
    scope, tests = frame.at(), [found.holds, subject.unchanged([])]
    if model.constraints or any(map(model.bounded, model.states)):
        tests.append(apply("lt", 0, temperature * built.temperature))
    frame.require(scope, combine("and", tests), FAILURE)

    sums = r.local("sums", len(Total) * subject.machine.most_tasks)
    arguments = stretches(r, scope, corners, [*built.waypoints, *switches(model)], steps)
    arguments |= {"start": frame.start(_chosen(frame, x0, present)), "seed": seed, "sums": sums}
    totals = _joined(
        r, sums, launch(frame, scope, weighing(built.process, subject.machine), samples, arguments)
    )
    weight, count, heat = totals[Total.WEIGHT], samples.astype(F64), scope.value(temperature)
    if model.endless and not going > _OUTLASTING:
        r.require(
            totals[Total.GOING] <= 2 * _OUTLASTING * weight, "too many paths have not stopped by the end"
        )
    action = totals[Total.LEAST] - r.library("log", weight / count)
    value[0] = subject.sign * (heat * action + scope.value(split(model.objective.value).constant))
    ess = weight * weight / totals[Total.SQUARES]
    variance = r.library("max", 1 / ess - 1 / count, r.value(0, F64))
    error[0] = select(ess >= _LEAST_ESS, abs(heat) * r.library("sqrt", variance), math.inf)
    return [r]


def _chosen(frame: Frame, given: Parameter, present: Value) -> Parameter:
    """The given state, or else the file's."""
    r, model = frame.routine, frame.subject.model
    state = r.local("state", size(model.x))
    with r.when(present):
        r.copy(state, given)
    if all(isinstance(s.start, Expr) for s in model.states):
        with r.when(~present):
            frame.at().put(Window(state), frame.subject.starts)
    else:
        r.require(present, "give x0, since the problem's own start is random or free")
    return state


def _temperature(model: Model, noisiness: Expr) -> Expr:
    if not (attitude := risk(model)):
        return noisiness
    excess = 1 - attitude.exact * noisiness
    return noisiness / where(apply("lt", NEARLY_NEUTRAL, apply("abs", excess)), excess, NEARLY_NEUTRAL)


def _trial(built: Diffusion) -> Search:
    """It finds how long paths last, and how far they spread around a target."""
    steps = None if built.model.endless else _STEPS
    search = Search(built, Options(samples=_TRIAL_SAMPLES, steps=steps, guide=None), Run())
    if built.model.endless:
        search.run()
    return search


def _joined(r: Routine, sums: Parameter, tasks: Value) -> dict[Total, Value]:
    totals = {name: r.carried(name.name.lower(), math.inf if name == Total.LEAST else 0) for name in Total}
    least = totals[Total.LEAST]
    with r.loop(tasks) as task:
        least.value = r.library("min", least.value, sums[task * len(Total) + Total.LEAST])
    with r.loop(tasks) as task:
        row = Window(sums, task * len(Total))
        fade = r.library("exp", least.value - row[Total.LEAST])
        for name, factor in ((Total.WEIGHT, fade), (Total.SQUARES, fade * fade), (Total.GOING, fade)):
            totals[name].value += factor * row[name]
    return {name: total.value for name, total in totals.items()}

"""`simulate`: choosing what closes the loop, and checking what was asked for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from ocdsl.derive.belief import believing
from ocdsl.derive.belief.counts import BETA_BINOMIAL
from ocdsl.derive.belief.rewriting import mentions
from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods import METHODS, driver
from ocdsl.methods.controller import Controller
from ocdsl.methods.method import Method, Progress
from ocdsl.methods.sampling.devices import Device, available
from ocdsl.methods.simulation import policies
from ocdsl.methods.simulation.controllers import CALLS, drive
from ocdsl.methods.simulation.estimates import MOST_STEPS, first_duration
from ocdsl.methods.simulation.scenario import nominal, settled_by
from ocdsl.model.errors import ProblemError
from ocdsl.model.flat import flatten
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe
from ocdsl.results.simulation import Simulation
from ocdsl.results.solution import Solution, StateFunction
from ocdsl_grammar import Diagnostic

_MOST_RUNS, _CONTROLLER_RUNS = 10**8, 20
_HORIZONS = 10  # of a controller, that stand for an endless run


@dataclass(frozen=True)
class Request:
    """What is None is chosen to suit the problem."""

    runs: int | None
    duration: float | None
    steps: int | None
    period: float | None
    seed: int
    progress: Progress
    device: Device = "cpu"

    def checked(self, model: Model) -> "Request":
        discrete = model.time.discrete
        if discrete and self.steps is not None:
            raise ProblemError("'steps' is for continuous time; give the number of steps as 'duration'")
        return replace(
            self,
            runs=_positive("runs", self.runs, _MOST_RUNS),
            steps=_positive("steps", self.steps, MOST_STEPS),
            duration=_positive("duration", self.duration, 16 * MOST_STEPS if discrete else None),
            period=_positive("period", self.period, 16 * MOST_STEPS if discrete else None),
        )


def _positive(name: str, value: Any, most: int | None) -> Any:
    """With a `most`, it is a whole number."""
    if value is None:
        return None
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if most is None and 0 < number < math.inf:
        return number
    if most and 0 < number <= most and number.is_integer():
        return int(number)
    wanted = f"a whole number from 1 to {most:,}" if most else "a positive number"
    raise ProblemError(f"'{name}' cannot be {value!r}; give {wanted}")


def simulate(
    recipe: Recipe,
    model: Model,
    name: str | None,
    options: Mapping[str, Any],
    solution: Solution | None,
    changes: Mapping[str, Any],
    request: Request,
) -> Simulation:
    """`changes` are params of the plant alone: the controls are worked out for `model`.

    The option `device` is where the plant runs, whatever the method. A method that has it gets it too.
    """
    placed = {key: value for key, value in options.items() if key == "device"}
    options = {key: value for key, value in options.items() if key != "device"}
    request = replace(request, device=available(placed.get("device", request.device)))
    request, plant = request.checked(model), recipe.with_params(changes).model() if changes else model
    if [q.shape for q in (*plant.x, *plant.u)] != [q.shape for q in (*model.x, *model.u)]:
        raise ProblemError("the plant's params must not change the size of a state or a control")
    if solution and (name or options):
        raise ProblemError("a saved solution's policy takes no method and no options")
    try:
        plant = _as_believed(plant, changed=bool(changes)) if plant.unknowns else plant
        if solution:
            found = _by_policy(model, plant, solution, request)
        elif not (model.controls or model.variables):
            if name or options:
                raise ProblemError("this problem has no control, so it takes no method and no options")
            found = replace(_run(plant, None, request), control="none")
        elif method := _planner(model, name):
            assert method.planning is not None
            options |= _taken(placed, method.planning.options)
            found = _by_controller(recipe, model, plant, method, options, request)
        else:
            _refuse_period(request)
            options |= placed and _taken(placed, driver.choose(model, name)[0].options)
            solution = driver.solve(model, name, options, request.seed, None, request.progress)
            found = _by_policy(model, plant, solution, request)
    except Unfit as unfit:
        message = f"this cannot be simulated: {unfit.reason}"
        raise ProblemError.at(plant.source, Diagnostic(unfit.span, message, "")) from None
    random = found.runs > 1 or Feature.NOISE in features(plant) or Feature.RANDOM_START in features(plant)
    return replace(found, seed=request.seed if random or found.seed else None)


def _as_believed(plant: Model, *, changed: bool) -> Model:
    """Steps that are drawn from the belief have the same law as those with a truth drawn from the prior."""
    belief, span = believing(plant), plant.unknowns[0].span
    if changed:
        raise Unfit(span, "there is an unknown, and the plant differs from the model that learns it")
    if belief.sunk:
        raise Unfit(span, "a part of the objective depends on the unknowns alone")
    for noise in belief.model.noises:
        if noise.law.name == BETA_BINOMIAL or mentions([noise.symbol], *noise.law.arguments):
            raise Unfit(noise.span, f"'{noise.symbol.name}' tries one unknown several times in a step")
    return belief.model


def _taken(options: dict[str, Any], settings: type[Any]) -> dict[str, Any]:
    return {field.name: options[field.name] for field in fields(settings) if field.name in options}


def _planner(model: Model, name: str | None) -> Method[Any] | None:
    """The method, if it is to act as a controller: when it is named, or has no policy but to plan anew."""
    named = name or (model.preference and model.preference.method)
    method = driver.named(named) if named else driver.choose(model, None)[0]
    asked = name or (model.preference and method.figure == "policy's cost")
    return (
        method
        if method.planning and (asked or (method.planning.shrinks and not model.time.discrete))
        else None
    )


def _refuse_period(request: Request) -> None:
    if request.period:
        raise ProblemError("'period' is for a controller; a policy acts at every step")


def _run(plant: Model, policy: StateFunction | None, request: Request) -> Simulation:
    _refuse_period(request)
    return policies.simulate(
        plant,
        policy,
        request.runs or policies.RUNS,
        request.seed,
        steps=request.steps,
        duration=request.duration,
        progress=request.progress,
        device=request.device,
    )


def _by_policy(model: Model, plant: Model, solution: Solution, request: Request) -> Simulation:
    if model.controls and solution.feedback is None:
        able = " or ".join(name for name, method in METHODS.items() if method.planning)
        raise ProblemError(f"'{solution.method}' gives no feedback policy here; name a controller: {able}")
    plant = settled_by(plant, solution)
    # A formula does not say which times it holds for, but it was made for the problem's own.
    if (
        not model.endless
        and solution.feedback
        and (request.duration or 0) > first_duration(plant) * (1 + 1e-9)
    ):
        raise ProblemError(
            f"the policy ends with the horizon, after {first_duration(plant):g}; "
            "give a shorter duration, or name a controller"
        )
    found = _run(plant, solution.feedback if model.controls else None, request)
    control = f"the {'policy' if model.controls else 'variables'} from {solution.method}"
    figures = {"solved_objective": solution.objective, **found.diagnostics}
    return replace(found, control=control, diagnostics=figures)


def _by_controller(
    recipe: Recipe,
    model: Model,
    plant: Model,
    method: Method[Any],
    options: Mapping[str, Any],
    request: Request,
) -> Simulation:
    assert method.planning is not None
    if request.steps:
        raise ProblemError("'steps' is for a policy; give a controller's 'period', or its own option 'steps'")
    random = not features(plant).keys().isdisjoint((Feature.NOISE, Feature.RANDOM_START))
    settings, _ = driver.configured(model, replace(method, options=method.planning.options), options, 0)
    if method.planning.shrinks and not settings.horizon and not model.endless:
        within = (request.duration or first_duration(plant)) <= first_duration(model)
        options = {**options, "horizon": "shrinking"} if within else options
    planned = model if method.random or method.planning.noisy else nominal(model)
    controller = Controller(recipe, planned, method.name, options, request.seed)
    if plant.variables:  # the plant keeps those of the first plan
        for state in (s for s in plant.states if not getattr(s.start, "constant", False)):
            raise Unfit(state.span, f"there are variables, and the start of '{state.name}' is not given")
        controller(flatten(plant.value, [state.start for state in plant.states]))  # type: ignore[misc]
        assert controller.plan is not None
        plant = settled_by(plant, controller.plan)
    horizon = settings.horizon if isinstance(settings.horizon, float) else first_duration(plant)
    duration = request.duration or (_HORIZONS * horizon if plant.endless else None)
    calls = getattr(settings, "steps", None) or CALLS
    period = request.period or (1 if model.time.discrete else min(horizon, duration or horizon) / calls)
    runs = (request.runs or (_CONTROLLER_RUNS if random else 1)) if random or method.random else 1
    found = drive(
        plant,
        controller,
        controller.reset,
        runs,
        request.seed,
        duration=duration,
        period=period,
        progress=request.progress,
        device=request.device,
    )
    return replace(
        found, control=f"the controller {method.name}", seed=request.seed if method.random else None
    )

"""Policies and controllers in closed loop, beside the solvers' figures and the NumPy simulator."""

import json
import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app
from ocdsl.methods import closed_loop
from ocdsl.methods.simulation.controllers import drive
from ocdsl.methods.simulation.policies import simulate
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import symbol
from ocdsl.results.policies import AffineFeedback, PathFeedback
from ocdsl.results.solution import StateFunction
from ocdsl.results.tables import GridPolicy

WALK = "time t in [0, 1]; state x = 0.5; noise W; dx = dW;"
DRIFT = "param a = 0; time t in [0, 2]; state x = 1; control u; x' = a + u; minimize integral(x^2 + u^2)"


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n").replace(";", "\n"))


def policies():
    normal = np.random.default_rng(0).standard_normal
    schedule = (np.array([0, 0.2, 0.3, 0.7, 1]), np.array([0, 0.4, 1]))
    frame = (np.array([0, 0.4, 1]), -np.ones(3), np.ones(3), np.array([0, 1.0, 0]), normal((3, 4, 5, 6, 2)))
    bounds = (np.array([-1, -np.inf]), np.array([1, 2.0]))
    return [
        AffineFeedback(*schedule, normal((4, 3, 2, 4)), normal(3)),
        AffineFeedback(np.array([0, np.inf]), np.zeros(1), normal((1, 1, 2, 4)), normal(3)),
        PathFeedback(*schedule, normal((4, 3, 2, 3)), np.zeros(3), normal((4, 3, 5, 1)), *bounds, ""),
        GridPolicy(*frame, np.array(1.0)),
        GridPolicy(*frame, np.array(0.0)),
    ]


@pytest.mark.parametrize("policy", policies())
def test_a_formula_is_the_policy(policy):
    time, states = symbol("t", "time"), [symbol("a", "state"), symbol("b", "state", (1, 2))]
    rng = np.random.default_rng(1)
    t, x = np.append(rng.random(200), [0, 0.3, 1]), rng.uniform(-1.5, 1.5, (203, 3))
    outputs, params = policy.formula(time, states)
    found = flatten(Evaluator({**params, time: t, **unflatten(states, x)}), outputs)
    assert found == pytest.approx(getattr(policy, "unflagged", policy)(t, x))


@pytest.mark.parametrize("name", ["scalar_riccati", "risk_sensitive", "first_exit"])
def test_an_optimal_policy_costs_the_optimum(problems, name):
    found = ocdsl.load(problems / f"{name}.oc").simulate(runs=20_000, seed=1)
    assert abs(found.cost - found.diagnostics["solved_objective"]) < 3 * found.error < 0.03 * found.cost


def test_it_agrees_with_the_numpy_simulator():
    model = parsed(
        "time t in 0..6; state x[2] ~ normal(0, 1); control u in [-1, 1]; noise w ~ beta(2, 1 + u^2);"
        "next(x) = [x[1] + u*w, x[2] - x[1]/2]; require x[2] + u < 2; require total(u^2) < 3;"
        "stop when x[1] > 1.5; maximize final(x[2]) - total(u^2 + w) + at(2, x[1])"
    ).model
    policy = AffineFeedback(np.array([0, np.inf]), np.zeros(1), np.array([[[[-0.5, 0.2, 0]]]]), np.zeros(2))
    found = simulate(model, policy, 40_000, seed=1)
    other = closed_loop.simulate(model, lambda t, x: policy(t, x).clip(-1, 1), 40_000, 0, seed=1)
    assert 0.05 < found.violation_fraction == pytest.approx(other.violation_fraction, abs=0.01)
    assert found.terms == pytest.approx(other.terms, abs=0.04)
    assert found.trajectory["x"] == pytest.approx(other.x, abs=0.04)
    assert found.sd["x"] == pytest.approx(other.x_sd, abs=0.04)


@pytest.mark.parametrize(
    "wall", ["require x > 0; minimize final(x)", "minimize final(x) + integral(inf*(x < 0))"]
)
def test_the_cost_is_that_of_the_survivors(wall):
    found, survive = parsed(WALK + wall).simulate(runs=20_000, steps=32, seed=1), 2 * stats.norm.cdf(0.5) - 1
    assert found.violation_fraction == pytest.approx(1 - survive, abs=0.012)
    assert found.cost == pytest.approx(0.5 / survive, abs=3 * found.error)  # x is a martingale
    assert found.trajectory["x"][-1] == pytest.approx(found.cost)
    assert np.isinf(found.costs).mean() == found.violation_fraction


def test_an_exact_target_is_missed_and_not_violated():
    found = parsed(WALK + "require final(x) == 1; minimize final(x)").simulate(runs=20_000, seed=1)
    assert found.violation_fraction == 0
    assert found.misses == pytest.approx({"final(x) == 1": math.sqrt(1.25)}, rel=0.02)
    assert found.quantiles[0.95] == pytest.approx(0.5 + 1.645, abs=0.05)
    assert found.fan["x"][-1] == pytest.approx(stats.norm(0.5).ppf(list(found.quantiles)), abs=0.1)


@pytest.mark.parametrize("name", ["spring", "brachistochrone", "bryson_denham"])
def test_without_noise_it_is_exact(problems, name):
    found = ocdsl.load(problems / f"{name}.oc").simulate()
    assert (found.runs, found.violation_fraction) == (1, 0)
    assert found.cost == pytest.approx(found.diagnostics["solved_objective"], rel=1e-6)
    assert max(found.misses.values(), default=0) < 1e-6


def test_phases_take_turns():
    text = "time t in [0, 3]; state x = 0; phase up until 1, down; x' = 2 during up; x' = -x during down;"
    assert parsed(text + "minimize final(x)").simulate().cost == pytest.approx(2 / math.e**2, rel=1e-7)


def test_a_plant_may_differ_from_the_model():
    problem = parsed(DRIFT.replace("[0, 2]", "[0, inf]"))  # the policy is u = -x
    found = problem.simulate(plant={"a": 3}, duration=2)
    assert found.trajectory["x"] == pytest.approx(3 - 2 * np.exp(-found.t), rel=1e-6)
    assert problem.simulate().cost == pytest.approx(1, rel=1e-6)


def test_a_control_is_held_between_calls_and_through_a_failure():
    calls = []

    def controller(x, t):
        calls.append(t)
        if t == 1:
            raise ocdsl.SolveError("infeasible", "no plan")
        return -x

    found = drive(parsed(DRIFT).model, controller, calls.clear, 2, period=0.5)
    assert calls == [0, 0.5, 1, 1.5]
    assert np.interp([0.5, 1, 1.5, 2], found.t, found.trajectory["x"]) == pytest.approx([0.5, 0.25, 0, 0])
    assert found.diagnostics["failed_calls"] == 2


def test_a_policy_with_no_formula_meets_the_same_noise(problems):
    problem = ocdsl.load(problems / "scalar_riccati.oc")
    policy = problem.solve().feedback

    class Opaque(StateFunction):
        def __call__(self, t, x):
            return policy(t, x)

    stepped, inlined = (simulate(problem.model, p, 40, steps=n) for p, n in ((Opaque(), 256), (policy, 4096)))
    assert stepped.costs == pytest.approx(inlined.costs, rel=0.05)


def test_direct_controls_a_noisy_plant(problems):
    problem = ocdsl.load(problems / "scalar_riccati.oc")
    planned = problem.simulate("direct", runs=2, period=1 / 16, seed=1, horizon="shrinking")
    assert planned.costs == pytest.approx(problem.simulate(runs=2, steps=4096, seed=1).costs, rel=0.15)


def test_threads_change_nothing_and_memory_does_not_grow_with_the_steps():
    model = parsed(WALK + "minimize final(x)").model
    one = simulate(model, None, 100_000, steps=256, threads=1)
    tracemalloc.start()
    two = simulate(model, None, 100_000, steps=256, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(one.costs, two.costs) and np.array_equal(one.sd["x"], two.sd["x"])
    assert peak < 100_000 * 256 * 8 / 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"runs": 0}, "'runs' cannot be 0"),
        ({"duration": math.nan}, "a positive number"),
        ({"duration": 3}, "ends with the horizon"),
        ({"plant": {"b": 1}}, "no param 'b'"),
        ({"period": 0.1}, "is for a controller"),
        ({"method": "direct", "steps": 10}, "is for a policy"),
        ({"nonsense": 1}, "nonsense"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        parsed(DRIFT).simulate(**given)


def test_a_solution_with_no_policy_is_refused():
    with pytest.raises(ocdsl.ProblemError, match="no feedback policy"):
        parsed(DRIFT).simulate(start=replace(parsed(DRIFT).solve(), feedback=None))


def test_the_command_follows_a_saved_policy(problems, tmp_path):
    file, saved = problems / "scalar_riccati.oc", tmp_path / "saved.npz"
    ocdsl.load(file).solve().save(saved)
    outputs = [f"--out={tmp_path}/runs.{suffix}" for suffix in ("csv", "npz")] + [
        f"--plot={tmp_path}/fan.png"
    ]
    command = ["simulate", str(file), "--from", str(saved), "--seed", "3", "--runs", "500"]
    found = json.loads(CliRunner().invoke(app, [*command, "--json", *outputs]).stdout)
    assert found["cost"] == ocdsl.load(file).simulate(runs=500, seed=3).cost
    assert found["cost"] == pytest.approx(np.load(tmp_path / "runs.npz")["costs"].mean())
    assert sum(found["histogram"]["counts"]) == 500
    assert (tmp_path / "runs.csv").read_text().startswith("t,x,sd(x),q05(x)")
    assert (tmp_path / "fan.png").read_bytes().startswith(b"\x89PNG")
    assert "the policy from riccati" in CliRunner().invoke(app, command).stdout
    assert CliRunner().invoke(app, [*command, "--method", "hjb"]).exit_code == 2

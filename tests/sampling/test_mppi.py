"""The MPPI controller, against closed forms and the other methods."""

import math
import tracemalloc

import numpy as np
import pytest

import ocdsl
from ocdsl.model import recipe
from ocdsl_codegen.compiler import compilations

LINE = "time t in [0, 1]; state x = 1; control u{}; x' = u;"
REGULATOR = (
    "time t in [0, 1]; state x = 1; control u; noise W; dx = u*dt + dW; minimize integral(x^2 + u^2)/2;"
)
GOAL = (
    "param goal = [1, 2], pull = 4, twice = 2*goal, k = 1; time t in 0..3; state p[2] = 0; control u[2];"
    "next(p) = p + u; minimize total(u @ u) + final(pull*norm(p - twice/2)^2 + 0*p[k])"
)


def parse(text, **params):
    return ocdsl.parse(text.replace("; ", "\n").replace(";", "\n"), **params)


def first_control(solution):
    return np.hstack(list(solution.control.values()))


def mppi(text, **options):
    return parse(text).controller("mppi", **{"seed": 0, "threads": 1} | options)


@pytest.mark.parametrize("guess", [0, 2])
def test_with_a_lambda_the_control_is_the_optimum_wherever_it_starts(guess):
    controller = mppi(f"{REGULATOR} guess u = {guess}", steps=100)
    # Counting u²/2 twice would give -0.43.
    assert controller([1.0]) == pytest.approx([-math.tanh(1)], abs=0.01)
    assert controller.diagnostics["temperature"] == pytest.approx(1)
    assert 0.5 < controller.diagnostics["ess_fraction"] <= 1


@pytest.mark.parametrize(("unit", "money"), [(1, 1), (1e6, 1e-10), (1e-6, 1e10)])
def test_the_defaults_work_at_any_scale(unit, money):
    text = (
        "param unit = 1, money = 1; time t in 0..10; state x = 1, v = 0; control u, w; next(x) = x + v/4 + w;"
        "next(v) = v + u/unit; maximize -money*total(x^2 + v^2 + (u/unit)^2 + 20*w^2)"
    )
    problem = parse(text, unit=unit, money=money)
    best, controller = parse(text).solve("riccati"), problem.controller("mppi", seed=0, warmup=200)
    assert controller([1, 0]) / [unit, 1] == pytest.approx(first_control(best), abs=0.01)
    assert controller.plan.objective / money == pytest.approx(best.objective, rel=1e-3)
    assert controller.plan["x"] == pytest.approx(best["x"], abs=0.01)


def test_a_long_run_average_is_taken_over_the_plan():
    text = LINE.format("").replace("1]", "inf]") + "minimize average(x^2 + u^2)"
    assert mppi(text, horizon=3)([1]) == pytest.approx([-math.tanh(3)], abs=0.08)


def test_bounds():
    # A control outside its bounds would make the cost NaN.
    text = (
        "param low = -1, high = 1, pull = 0; time t in [0, 1]; state x = 0; control u in [low, high];"
        "x' = u + 0.001*sqrt((u - low)*(high - u)); minimize integral(u^2) + final(pull*x)"
    )
    controller = mppi(text)
    for params, best in ({}, 0), ({"pull": 10}, -1), ({"low": -2, "high": 0.2}, 0):
        controller.reset()
        assert controller([0], params=params) == pytest.approx([best], abs=0.03)
        assert controller.diagnostics["undefined"] == 0


def test_a_periodic_state_takes_the_short_way():
    text = "time t in [0, 1]; state a in [-pi, pi] periodic = 0; control u; a' = u;"
    controls = [
        mppi(text + "minimize integral(u^2) + final(9*wrap(a + 3)^2)")([a]) for a in (3, 3 + math.tau)
    ]
    assert controls[0] == pytest.approx([0.9 * (math.tau - 6)], abs=0.02)
    assert controls[1] == pytest.approx(controls[0], abs=0.02)


def test_a_moving_goal_builds_and_compiles_nothing(monkeypatch):
    controller = mppi(GOAL, iterations=40)
    controller([0, 0])
    compiled, goal = len(compilations), np.zeros(2)
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "build", None)
        for step in (1, 2, -3):
            goal[:] = step, -step  # in place, as a caller might
            assert controller([0, 0], params={"goal": goal}) == pytest.approx(goal * 4 / 13, abs=0.02)
        assert controller([0, 0], params={"pull": 1}) == pytest.approx([1 / 4, 2 / 4], abs=0.02)
        assert controller([0, 0]) == pytest.approx([4 / 13, 8 / 13], abs=0.02)
    assert len(compilations) == compiled
    with pytest.raises(ocdsl.ProblemError, match="out of range"):
        controller([0, 0], params={"k": 3})
    with pytest.raises(ocdsl.ProblemError, match="not a number"):
        controller([0, 0], params={"pull": math.nan})


def test_a_param_that_sets_lambda_is_followed():
    controller = mppi("param nu = 1;" + REGULATOR.replace("noise W", "noise W ~ wiener(nu)"))
    for nu in (1, 0.25):
        controller([1.0], params={"nu": nu})
        assert controller.diagnostics["temperature"] == pytest.approx(nu)


def test_time_is_absolute():
    text = LINE.format("").replace("1]", "10]") + "minimize integral((u - sin(t))^2) + at(7.5, 2*x)"
    controller = mppi(text, horizon=1, steps=10, iterations=100)
    for t, pull in (1, 0), (7, 1), (7.2, 1), (7.6, 0):
        assert controller([0], t) == pytest.approx([math.sin(t) - pull], abs=0.02)


def test_a_shrinking_horizon_follows_its_first_plan():
    controller = mppi(
        LINE.format("") + "minimize integral(u^2) + final(3*x^2)", horizon="shrinking", steps=10
    )
    for t in np.arange(10) / 10:
        assert controller([1 - 0.75 * t], t) == pytest.approx([-0.75], abs=0.03)
        assert controller.plan.t[[0, -1]] == pytest.approx([t, 1])


def test_a_wall_is_kept_and_only_no_survivor_raises():
    controller = mppi(LINE.format(" in [-1, 1]") + "require x >= 0.5; minimize integral(x + u^2/10)")
    x, lowest = 1.0, 1.0
    for k in range(80):
        x += controller([x], k / 50)[0] / 50
        lowest = min(lowest, x)
    assert 0.5 <= lowest <= x < 0.53
    assert controller([0.49], 1.6) > 0 < controller.diagnostics["grace"]
    with pytest.raises(ocdsl.SolveError, match="no path survives") as raised:
        controller([-3], 1.62)
    assert raised.value.status == controller.diagnostics["status"] == "infeasible"
    assert controller.plan["x"][0] == 0.49
    assert controller([2], 1.64) < -0.8


def test_a_guess_that_hits_a_wall_is_repaired():
    text = "time t in [0, 4]; state x in [-0.2, 0.2] = 0; control u in [-5, 5]; x' = 3 + u;"
    text += "minimize integral(x^2)"
    controller = mppi(text, samples=128)
    controller([0])
    assert controller.diagnostics["survivors"] > 0 and abs(controller.plan["x"]).max() <= 0.2


def test_paths_that_come_to_nan_are_counted_and_weigh_nothing():
    controller = mppi(LINE.format("") + "minimize integral(u^2) - final(sqrt(x))", sigma=2)
    assert controller([1]) == pytest.approx([0.226], abs=0.05)  # 4u·√(1 + u) = 1
    assert controller.diagnostics["undefined"] > 0
    with pytest.raises(ocdsl.SolveError, match=r"'sqrt\(x\)' \(line 5\) is undefined"):
        controller([-1e3])


def test_stopping_in_least_time():
    controller = mppi(LINE.format(" in [-2, 1]") + "stop when x <= 0; minimize integral(1) + final(x^2)")
    assert controller([1]) == pytest.approx([-2], abs=0.1)
    assert controller.plan.objective == pytest.approx(0.5, abs=0.02)


def test_a_cost_map_is_read_as_direct_reads_it():
    text = (
        "param xs = linspace(-3, 3, 31), ys = [-3, -1, 0, 3];"
        "param Z = [[(xs[i] - 1)^2 + ys[j] for j in 1..4] for i in 1..31];"
        "time t in 0..1; state x = 0, y = 0; control a, b; next(x) = a; next(y) = b;"
        "minimize total(interp(a, b, xs, ys, Z) + b^2)"
    )
    controller, best = mppi(text), parse(text).solve("direct")
    assert controller([0, 0]) == pytest.approx(first_control(best), abs=0.02)
    assert controller.plan.objective == pytest.approx(best.objective, abs=1e-3)


def test_controls_from_finite_sets():
    text = (
        "time t in 0..4; state x = 0; control n in -3..3, gear in {5, 0.5, -2}; next(x) = x + n;"
        "minimize total(n^2 + (gear - t)^2) + final(10*(x - 8)^2)"
    )
    controller = mppi(text)
    assert controller([0]).tolist() == [2, 0.5]
    assert controller.plan["gear"][:4].tolist() == [0.5, 0.5, 0.5, 5]


def test_the_models_own_noise_is_planned_for():
    text = "time t in 0..1; state x = 0; control u; noise w ~ normal(1, 1); next(x) = x + w*u;"
    text += "minimize final((x - 1)^2)"
    options = {"samples": 8192}
    (u,) = mppi(text, **options)([0])
    assert 2 * u**2 - 2 * u + 1 < 0.6  # the mean cost: at best 0.5, and 1 for a plan that ignores the noise
    assert mppi(text, nominal=True, **options)([0]) == pytest.approx([1], abs=0.02)


def test_smoothing_correlates_the_noise():
    # With no cost, one update leaves only a trace of the noise in the plan.
    def roughness(smoothing):
        controller = mppi(
            LINE.format("") + "minimize final(x/1e30)", sigma=1, temperature=1, smoothing=smoothing
        )
        controller([0])
        u = controller.plan["u"]
        return np.diff(u).std() / np.sqrt(np.mean(u**2))

    assert roughness(1) < 0.5 and roughness(0) > 1


def test_threads_change_nothing_and_a_warm_step_allocates_little():
    controllers = [mppi(REGULATOR, samples=100_001, warmup=2, threads=n) for n in (1, 3)]
    assert len({controller([1.0]).tobytes() for controller in controllers}) == 1
    assert controllers[0].diagnostics["survivors"] == 100_002
    tracemalloc.start()
    controllers[0]([0.9])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("require final(x) == 0; minimize integral(u^2)", "equality"),
        ("require integral(u^2) <= 1; minimize final(x)", "past"),
        ("variable a; minimize integral((u - a)^2)", "variable"),
    ],
)
def test_refusals_name_the_line(lines, reason):
    with pytest.raises(ocdsl.ProblemError, match=rf"(?s):5:.*{reason}"):
        mppi(LINE.format("") + lines)


@pytest.mark.parametrize("sigma", [0, -1, [1, 2], "wide"])
def test_a_bad_sigma(sigma):
    with pytest.raises(ocdsl.ProblemError, match="sigma"):
        mppi(REGULATOR, sigma=sigma)([1])


def test_the_policys_cost_is_near_the_optimum():
    problem = parse(REGULATOR)
    found = problem.solve("mppi", seed=1, runs=100, samples=256, steps=20, iterations=1, warmup=10)
    assert found.error < 0.06 and abs(found.objective - problem.solve("riccati").objective) < 3 * found.error
    assert found.control["u"] == pytest.approx(-math.tanh(1), abs=0.05)
    assert "not the optimum" in found.notes[0]


def test_it_is_the_last_resort():
    problem = parse(
        "time t in [0, 1]; state x[5] = 1; control u[5] in [-1, 1]; noise W[5] ~ wiener(1e-4);"
        "dx = u*dt + dW; maximize -integral(u @ u) - final(sum(x^4))"
    )
    found = problem.solve(seed=0, runs=4, steps=10)
    assert found.method == "mppi"
    assert found.objective == pytest.approx(-5 * (0.41025**2 + 0.58975**4), rel=0.05)  # u = 2(1 - u)³
    assert found.diagnostics["policy_cost"] == found.objective

"""`pice` against closed forms."""

import math
from pathlib import Path

import numpy as np
import pytest

import ocdsl
from ocdsl.model.errors import ProblemError
from ocdsl_codegen import F64, I32, Kernel, compile_kernel

PROBLEMS = Path(__file__).parents[2] / "problems"
PLAIN = {"seed": 1, "guide": None, "threads": 1}
LOG_STATE = 1.417335
WALK = """
param alpha = 2
time t in [0, 1]
state x {start}
control u
noise W
dx = u*dt + dW
{goal}
"""
COST = "integral(u^2/2) + final(alpha/2*x^2)"


def walk(start="= 1", goal=f"minimize {COST}"):
    return ocdsl.parse(WALK.format(start=start, goal=goal))


def agrees(solution, value, control):
    assert abs(solution.objective - value) < 3 * solution.error < 0.1 * abs(value)
    found, error = (np.hstack(list(group.values())) for group in (solution.control, solution.control_error))
    assert (abs(found - control) < 4 * error).all()


def late(solution, name):
    return np.median(solution.diagnostics["learning"][name][-8:])


@pytest.fixture(scope="module")
def log_state():
    return ocdsl.load(PROBLEMS / "log_state.oc")


@pytest.fixture(scope="module")
def learned(log_state):
    return log_state.solve("pice", basis="[log(x)]", **PLAIN)


def test_a_basis_that_holds_the_optimum_finds_it(learned):
    agrees(learned, LOG_STATE, 0.630134)
    t, x = np.meshgrid([0.2, 0.45, 0.7], [0.6, 1.5])
    assert learned.policy(t, x[..., None])[..., 0] == pytest.approx(-10 * np.log(x) / (11 - 10 * t), rel=0.05)
    figures = learned.diagnostics
    assert abs(figures["policy_cost"] - LOG_STATE) < 3 * figures["policy_cost_error"]
    assert figures["violation_fraction"] == 0


@pytest.mark.parametrize(
    ("options", "costs", "fractions"),
    [
        ({"basis": [1], "intervals": 1}, (5.0, 5.45), (0.40, 0.435)),
        ({"basis": "[1, x]"}, (1.48, 1.56), (0.78, 1)),
        ({"basis": ["1", "x", "x^2"]}, (1.42, 1.48), (0.92, 1)),
    ],
)
def test_the_log_state_table(log_state, options, costs, fractions):
    solution = log_state.solve("pice", steps=1000, samples=1024, iterations=40, **options, **PLAIN)
    agrees(solution, LOG_STATE, 0.630134)
    assert solution.diagnostics["learning"]["ess_fraction"][0] == pytest.approx(0.3384, abs=0.03)
    assert costs[0] < np.sort(solution.diagnostics["learning"]["cost"][-8:])[2] < costs[1]
    assert fractions[0] < late(solution, "ess_fraction") < fractions[1]


def test_the_error_is_honest(log_state):
    options = PLAIN | {"basis": "[log(x)]", "iterations": 4, "samples": 256, "steps": 64}
    found = [log_state.solve("pice", **options | {"seed": seed}) for seed in range(20)]
    misses, errors = np.array([(s.objective - LOG_STATE, s.error) for s in found]).T
    assert np.mean(abs(misses) < 2 * errors) >= 0.9
    assert np.median(errors) < 3 * np.sqrt(np.mean(misses**2))


def test_threads_do_not_matter(log_state):
    options = PLAIN | {"basis": "[log(x)]", "iterations": 3}
    one, three = (log_state.solve("pice", **options | {"threads": n}) for n in (1, 3))
    assert one.objective == three.objective
    assert one.policy(0.5, 2) == three.policy(0.5, 2)


def test_it_resumes_from_a_file_and_plots_the_whole_curve(log_state, learned, tmp_path):
    learned.save(tmp_path / "run.npz")
    options = PLAIN | {"basis": "[log(x)]", "start": tmp_path / "run.npz"}
    assert log_state.solve("pice", iterations=0, **options).policy(0.5, 2) == learned.policy(0.5, 2)
    resumed = log_state.solve("pice", iterations=4, **options)
    costs = resumed.diagnostics["learning"]["cost"]
    assert len(costs) == learned.diagnostics["iterations"] + 4
    assert costs[0] > 7 > 1.5 > costs[-4]
    assert [axes.get_xlabel() for axes in resumed.plot(tmp_path / "run.png").axes[-2:]] == ["iteration"] * 2


def test_it_learns_from_a_policy_of_another_form(log_state, learned):
    fitted = log_state.solve("pice", basis=[1], intervals=1, iterations=0, start=learned, steps=1000, **PLAIN)
    # In the mean, the optimal control is the same at all times.
    assert fitted.policy(0.5, 1) == pytest.approx(0.630134, abs=0.05)


def test_a_reward_from_a_random_start_is_not_pooled():
    goal = f"maximize -({COST})\nsolve with pice(basis = [1, x], samples = 1024)"
    solution = walk("~ normal(0, 1)", goal).solve(**PLAIN)
    agrees(solution, -(1 / 3 + math.log(3) / 2), 0)
    assert late(solution, "objective") == pytest.approx(solution.objective, abs=0.1)
    assert solution.policy(0.48, 1) == pytest.approx(-2 / (3 - 2 * 0.48), abs=0.05)


def test_risk():
    problem = walk(goal=f"minimize risk_sensitive(0.25, {COST})").with_params(alpha=1)
    solution = problem.solve("pice", basis="x", **PLAIN)
    agrees(solution, 0.658791, -4 / 7)
    assert solution.policy(0.48, 1) == pytest.approx(-1 / (1 + 0.75 * 0.52), abs=0.04)


def test_coupled_controls_with_gains_of_their_own(cases):
    case = cases["full covariance, three states"]
    solution = case.problem.solve("pice", **PLAIN)
    agrees(solution, case.objective, case.control)
    assert solution.policy(0, [1, 0, -1]) == pytest.approx(case.control, abs=0.05)
    assert late(solution, "ess_fraction") > 0.95


def test_a_table_on_an_endless_horizon(cases):
    case = cases["first exit"]
    solution = case.problem.solve("pice", points=16, iterations=60, **PLAIN)
    agrees(solution, case.objective, case.control)
    assert solution.policy(0, 0.5) == pytest.approx(case.control, abs=0.25)


def test_a_target_that_the_controller_drops_still_counts(cases):
    case = cases["point targets"]
    solution = case.problem.solve("pice", samples=1024, steps=64, **PLAIN)
    assert abs(solution.objective - case.objective) < 3 * solution.error < 0.15


def test_the_acrobot_swings_up_and_balances():
    solution = ocdsl.load(PROBLEMS / "acrobot.oc").solve(
        seed=2, threads=1, iterations=10, steps=400, tol=0.05
    )
    figures = solution.diagnostics
    # A run that falls, or never gets up, costs some hundreds.
    assert solution.objective - 0.05 < figures["policy_cost"] < solution.objective + 1
    assert [solution[name][-1] for name in ("q1", "q2")] == pytest.approx([math.pi / 2, 0], abs=0.05)


def test_a_network_learns_the_regulator():
    options = {"width": 13, "iterations": 150, "steps": 100, "precision": "float32"}
    solution = walk().solve("pice", **options, **PLAIN)
    agrees(solution, 0.882639, -2 / 3)
    t, x = np.meshgrid([0.2, 0.5, 0.8], [0.4, 0.7, 1])  # where the paths go
    assert solution.policy(t, x[..., None])[..., 0] == pytest.approx(-2 * x / (3 - 2 * t), abs=0.1)
    assert late(solution, "ess_fraction") > 0.95


def test_the_pendulum_is_tempered_until_its_table_is_good():
    solution = ocdsl.load(PROBLEMS / "inverted_pendulum.oc").solve(steps=100, iterations=100, **PLAIN)
    assert abs(solution.objective - 7.6095) < 3 * solution.diagnostics["standard_error"] < 0.02
    assert abs(solution.objective - 7.51) < 2 * solution.error
    assert solution.diagnostics["learning"]["tempering"][0] < 0.3
    assert late(solution, "ess_fraction") > 0.08
    assert 7.5 < solution.diagnostics["policy_cost"] < 9.3
    assert solution.policy(0, [1, 0.5]) == solution.policy(3, [1 + 2 * math.pi, 0.5])


def test_the_qubit():
    solution = ocdsl.load(PROBLEMS / "qubit.oc").solve(seed=1, threads=1)
    assert abs(solution.objective + 4.153224) < 3 * solution.error < 0.005
    best = np.array([0.0939, 0.2796, 0.4584, 0.6257, 0.7771, 0.9083, 1.0159, 1.0977, 1.1521, 1.1788])
    sign = np.sign(solution["ux"][-1])
    assert sign * solution["ux"] == pytest.approx(best, abs=0.04)
    assert sign * solution["uy"] == pytest.approx(best[::-1], abs=0.04)


SCHEDULE = """
time s in [0, 2]
state y = 0
variable push[2] in [-1, 0.3]
noise V
dy = push[floor(s) + 1]*dt + dV
minimize sum(push^2)/2 + at(1, y^2) + final((y - 1)^2)
"""


def test_a_bounded_schedule_minimises_the_mean_cost():
    problem = ocdsl.parse(SCHEDULE)
    solution = problem.solve("pice", **PLAIN)
    assert solution["push"] == pytest.approx([0.28, 0.3], abs=0.02)
    assert abs(solution.objective - (3 + (0.28**2 + 0.3**2) / 2 + 0.28**2 + 0.42**2)) < 3 * solution.error
    assert (problem.solve("pice", start=solution, iterations=0, **PLAIN)["push"] == solution["push"]).all()


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        (SCHEDULE.replace("floor(s) + 1", "1"), 4, "not a schedule"),
        (SCHEDULE.replace("floor(s)", "floor(s + y)"), 4, "not a schedule"),
        (SCHEDULE.replace("y = 0", "y = push[1]"), 4, "not a schedule"),
        (SCHEDULE.replace("sum(push^2)", "sum(push)^2"), 7, "ties entries"),
        (SCHEDULE + "require y < 5 + s", 8, "constraint"),
        (SCHEDULE + "control u", 8, "feedback control"),
        (WALK.format(start="= free", goal=f"minimize {COST}"), 4, "free"),
    ],
)
def test_refusals(text, line, reason):
    verdict = ocdsl.parse(text).check().methods["pice"]
    assert reason in verdict.reason
    assert verdict.span.line == line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": "[1, y]"}, "unknown name 'y'"),
        ({"basis": "[1, u]"}, "depends on 'u'"),
        ({"basis": []}, "empty"),
        ({"basis": "x", "points": 4}, "not for a table"),
        ({"controller": "network", "intervals": 4}, "time as an input"),
        ({"points": 10**8}, "too many weights"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ProblemError, match=message):
        walk().solve("pice", **options)


@pytest.mark.parametrize(
    ("values", "first", "expected"),
    [
        ([1, 2, 3, 4], 1, [2, 3, 4]),
        ([1, 2, 3, 4], 9, [2, 3, 4]),
        ([1, 2, 3, 4], -1, [1, 2, 3]),
        ([1], 0, [1, 0, 0]),
    ],
)
def test_a_run_of_weights_stays_inside_its_array(values, first, expected):
    k = Kernel("run", 1)
    out, found = k.output("out", F64), np.zeros(3)
    for place, value in enumerate(k.input("values", F64).run(k.scalar("first", I32), 3)):
        out[place] = value
    compile_kernel(k)(1, {"values": values, "first": first, "out": found})
    assert found.tolist() == expected

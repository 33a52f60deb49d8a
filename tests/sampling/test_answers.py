"""The objective and the control against exact answers, and whether their errors are honest."""

import numpy as np
import pytest

import ocdsl


def test_an_exact_answer(case):
    solution = case.problem.solve("path_integral", seed=1, samples=case.samples)
    assert np.hstack(case.scores(solution)).max() < 3
    assert solution.error < 0.04 * max(1, abs(case.objective))
    assert not solution.diagnostics["nan_paths"]


@pytest.mark.parametrize(
    "name", ["end cost", "wall", "first exit", "point targets", "unstable drift", "random start"]
)
def test_errors_are_honest_over_many_seeds(cases, name):
    """benchmarks/honesty.py takes more seeds."""
    case, problem = cases[name], cases[name].problem
    solutions = [problem.solve("path_integral", seed=seed, samples=8000) for seed in range(30)]
    scores = np.array([np.hstack(case.scores(solution)) for solution in solutions])
    errors = np.array([(solution.error, solution.control_error["u"]) for solution in solutions])
    assert ((scores < 2).sum(axis=0) >= 0.9 * len(solutions)).all()
    assert (np.median(errors, axis=0) <= 3 * np.sqrt(np.mean((scores * errors) ** 2, axis=0))).all()


@pytest.mark.parametrize(
    "name",
    ["slits", "first exit", "exit from a ring", "random start", "unstable drift", "linear and cross terms"],
)
def test_the_defaults_meet_the_tolerance_in_single_precision(cases, name):
    solution = cases[name].problem.solve("path_integral", seed=2, precision="float32")
    assert np.hstack(cases[name].scores(solution)).max() < 3
    assert solution.error <= 0.01 * max(abs(solution.objective), *map(abs, solution.terms.values()))


def test_a_tighter_tolerance_is_met(cases):
    solution = cases["unstable drift"].problem.solve("path_integral", seed=3, tol=0.002)
    assert abs(solution.objective - cases["unstable drift"].objective) < 2 * solution.error < 0.004 * 1.6


def test_the_error_covers_steps_that_are_too_long(cases):
    solution = cases["unstable drift"].problem.solve("path_integral", seed=1, steps=20, samples=10**5)
    assert solution.diagnostics["steps"] == 20
    assert solution.diagnostics["step_bias"] > 10 * solution.diagnostics["standard_error"]
    assert 0.7 < cases["unstable drift"].scores(solution)[0] < 1.3


def test_a_wall_needs_no_small_steps(cases):
    solution = cases["wall"].problem.solve("path_integral", seed=1, steps=4, samples=10**6)
    assert solution.objective == pytest.approx(0.95992, abs=0.004)


def test_the_error_covers_a_wall_that_is_seen_only_at_the_steps(cases):
    text = cases["wall"].text.replace(
        "require x > 0", "param free = [0, 1]\nrequire free[clip(ceil(x), 0, 1) + 1] == 1"
    )
    solution = ocdsl.parse(text).solve("path_integral", seed=1, steps=100, samples=10**6)
    assert 0.8 < cases["wall"].scores(solution)[0] < 1.3


def test_the_control_does_not_get_noisier_as_the_step_shrinks(problems):
    problem = ocdsl.load(problems / "log_state.oc")
    errors = [problem.solve(seed=1, samples=10**5, steps=n).control_error["u"] for n in (100, 1000)]
    assert max(errors) < 0.08  # without the twin paths, the second would be 0.2


def test_log_state(problems):
    solution = ocdsl.load(problems / "log_state.oc").solve(seed=1)
    assert solution.method == "path_integral"
    assert abs(solution.objective - 1.417335) < 2 * solution.error < 0.028
    assert abs(solution.control["u"] - 0.630134) < 2 * solution.control_error["u"] < 0.1
    plain = ocdsl.load(problems / "log_state.oc").solve(seed=1, guide="none", samples=10**5, steps=256)
    assert plain.diagnostics["ess_fraction"] == pytest.approx(0.3384, abs=0.005)
    assert solution.diagnostics["ess_fraction"] > 0.6


@pytest.mark.parametrize(
    ("x0", "T", "objective", "control"),
    [(0, 2, 0.822365, 0), (0.5, 2, 0.853935, -0.127541), (0.5, 0.5, 0.695437, 0.523188)],
)
def test_delayed_choice(problems, x0, T, objective, control):
    solution = ocdsl.load(problems / "delayed_choice.oc", x0=x0, T=T).solve(seed=1)
    assert abs(solution.objective - objective) < 2 * solution.error < 0.02
    assert abs(solution.control["u"] - control) < 2 * solution.control_error["u"] < 0.15
    assert "density" in solution.notes[0]


def test_mean_paths_and_terms(cases):
    solution = cases["end cost"].problem.solve("path_integral", seed=1, samples=10**6)
    t = solution.t
    assert (t[0], t[-1]) == (0, 1)
    assert solution["x"] == pytest.approx(1 - 2 * t / 3, abs=0.005)
    assert solution.sd["x"] == pytest.approx(np.sqrt(t - 2 * t**2 / 3), abs=0.005)
    assert solution["u"] == pytest.approx(np.full_like(t, -2 / 3), abs=0.05)
    assert solution.terms["final(x^2)"] == pytest.approx(1 / 9 + 1 / 3, abs=0.005)
    assert sum(solution.terms.values()) == pytest.approx(solution.objective)


def test_stopped_paths_stay_where_they_left(cases):
    solution = cases["first exit"].problem.solve("path_integral", seed=1, samples=10**5)
    right, left = np.sinh(1.5) * np.exp(-2), np.sinh(0.5)
    assert solution["x"][-1] == pytest.approx((right - left) / (right + left), abs=0.02)
    assert solution["x"][-1] ** 2 + solution.sd["x"][-1] ** 2 == pytest.approx(1, abs=0.005)
    assert solution["u"][-1] == 0


def test_a_periodic_state_has_a_circular_mean():
    text = """
        time t in [0, 1]
        state x in [-pi, pi] periodic = 3
        control u
        noise W ~ wiener(0.25)
        dx = (1 + u)*dt + dW
        minimize integral(u^2/2)
    """
    solution = ocdsl.parse(text).solve("path_integral", seed=1, samples=10**5)
    assert solution["x"][[0, -1]] == pytest.approx([3, 4 - 2 * np.pi], abs=0.01)
    assert solution.sd["x"] == pytest.approx(np.sqrt(solution.t) / 2, abs=0.01)

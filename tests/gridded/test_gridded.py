"""Dynamic programming on a grid, against closed forms and other methods."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import ocdsl
from ocdsl.methods.discrete.gridded import means
from ocdsl.results.solution import Solution
from ocdsl.results.tables import OutsideGridWarning

from .cases import CASES, text


def parsed(statements: str) -> ocdsl.Problem:
    return ocdsl.parse(statements.replace(";", "\n"))


@cache
def solved(name: str) -> Solution:
    options = {"points": 49} if name == "dual control" else {}
    return ocdsl.parse(text(name)).solve("policy_iteration" if "..inf" in text(name) else "dp", **options)


@pytest.mark.parametrize("name", [name for name in CASES if name != "dual control"])
def test_the_error_covers_the_known_optimum(name: str) -> None:
    solution, (_, optimum, control) = solved(name), CASES[name]
    assert abs(solution.objective - optimum) <= solution.error <= 1e-3 * abs(optimum)
    if control is not None:
        assert np.ravel(*solution.control.values())[0] == pytest.approx(control, rel=1e-3, abs=1e-6)


def test_dual_control_probes() -> None:
    solution = solved("dual control")
    assert abs(solution.objective - CASES["dual control"][1]) <= solution.error
    assert abs(solution.control["u"]) == pytest.approx(1.00487, abs=0.05)


def test_value_iteration_agrees() -> None:
    solution = ocdsl.parse(text("brock mirman")).solve("value_iteration")
    assert abs(solution.objective - CASES["brock mirman"][1]) <= solution.error < 0.01


def test_two_states_agree_with_riccati() -> None:
    problem = parsed(
        "time t in 0..3; state x[2] = [1, -1]; control u; noise w ~ uniform(-1, 1);"
        "next(x) = [[1, 0.5], [0, 0.9]] @ x + [0, u + w]; minimize total(x @ x + u^2) + final(x @ x)"
    )
    solution = problem.solve("dp")
    assert abs(solution.objective - problem.solve("riccati").objective) <= solution.error < 0.01


def test_the_kernel_agrees_with_numpy(monkeypatch: pytest.MonkeyPatch) -> None:
    expected = solved("newsvendor").objective
    monkeypatch.setattr(means, "INTERPRETED", 1e4)
    assert ocdsl.parse(text("newsvendor")).solve("dp").objective == pytest.approx(expected, rel=1e-10)


def test_the_policy_and_the_value_are_saved_and_flag_the_outside(tmp_path: Path) -> None:
    solved("brock mirman").save(tmp_path / "run.npz")
    solution, k = ocdsl.load_solution(tmp_path / "run.npz"), np.array([0.1, 0.15, 0.2])
    assert solution.policy(0, k)[:, 0] == pytest.approx(0.73 * k**0.3, rel=1e-3)
    expected = CASES["brock mirman"][1] + 0.3 / 0.73 * np.log(k / 0.1)
    assert solution.value(7, k) == pytest.approx(expected, rel=1e-4)
    with pytest.warns(OutsideGridWarning):
        solution.policy(0, 50)


def test_a_finite_horizon_has_a_policy_for_each_time() -> None:
    solution = solved("finite cake")
    assert solution.policy([3, 8, 12], 0.5)[:, 0] == pytest.approx([0.05, 0.1, 0.5], rel=1e-3)
    assert solution.value(8, 0.5) == pytest.approx(5 * np.log(0.1), rel=1e-6)


@pytest.mark.parametrize(
    ("statements", "status"),
    [
        ("control u in [0, 1]; require final(x) >= 5; minimize total(u)", "infeasible"),
        ("control u; minimize final(x)", "unbounded"),
    ],
)
def test_no_answer(statements: str, status: str) -> None:
    with pytest.raises(ocdsl.SolveError) as caught:
        parsed(f"time t in 0..2; state x = 0; next(x) = x + u; {statements}").solve("dp")
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("state x[5] = 0; next(x) = x + u; minimize final(x @ x)", "5 real states"),
        ("state x = 0; next(x) = x + u; require total(u) <= 1; minimize final(x)", "holds an integral"),
        ("state x = 2; noise w ~ bernoulli(x); next(x) = x + u; minimize total(w)", "between 0 and 1"),
    ],
)
def test_refusals(statements: str, message: str) -> None:
    with pytest.raises(ocdsl.ProblemError, match=message):
        parsed(f"time t in 0..2; control u in [0, 1]; {statements}").solve("dp")


@pytest.mark.parametrize("seed", range(3))
def test_kinked_problems_agree_with_a_linear_programme(seed: int) -> None:
    from scipy.optimize import linprog

    start, price, goal = np.random.default_rng(seed).uniform([-1, 0.2, 0.5], [1, 2, 1.5]).round(2)
    solution = parsed(
        f"time t in 0..4; state x = {start}; control u in [-1, 1]; next(x) = x + u;"
        f"require final(x) >= {goal}; minimize total(x + {price}*abs(u)) + 10"
    ).solve("dp")
    later = np.arange(3, -1, -1)  # how many charged states each control moves; up and down are apart
    costs, rise = np.hstack([price + later, price - later]), np.repeat([1, -1], 4)
    optimum = linprog(costs, [-rise], [start - goal], bounds=(0, 1)).fun + 4 * start + 10
    assert abs(solution.objective - optimum) <= solution.error < 0.02

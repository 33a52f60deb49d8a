"""Optima that sit on a kink, against closed forms."""

import math

import numpy as np
import pytest
from scipy.optimize import linprog

import ocdsl

LINE = "time t in [0, 2]; state x = 0; control u; x' = u; "
SLOW = "time t in [0, 2]; state x = 0; control u in [-1, 1]; x' = u; "
CART = "time t in [0, 3]; state x = 0, v = 0; control u in [-1, 1]; x' = v; v' = u; "
PARKED = "require final(x) == 1, final(v) == 0; "
PLANE = "time t in [0, 1]; state x[2] = 0; control u[2]; x' = u; "
STEPS = "time t in 0..4; state x = 3; control u in [-1, 1]; next(x) = x + u; "
FUEL = 3 - math.sqrt(5)

EXACT = {
    "least fuel": (CART + PARKED + "minimize integral(abs(u))", FUEL),
    "least fuel, by max": (CART + PARKED + "minimize integral(max(u, -u))", FUEL),
    "fuel in the dynamics": (CART + PARKED + "state m = 5; m' = -abs(u); maximize final(m)", 5 - FUEL),
    "a budget of fuel": (CART + "require integral(abs(u)) <= 1, final(v) == 0; maximize final(x)", 1.25),
    "a budget to spare": (LINE + "require integral(abs(u)) <= 3, final(x) == 1; minimize integral(u^2)", 0.5),
    "a dead zone": (LINE + "minimize integral(u^2/2 + abs(u) - t*u)", -1 / 6),
    "a state held on the kink": (SLOW + "minimize integral(abs(x - 1))", 0.5),
    "at rest on two kinks": (
        "time t in [0, 8]; state x = 1; control u in [-1, 1]; x' = u; minimize integral(abs(x) + abs(u))",
        1.5,
    ),
    "a hinge": (SLOW + "minimize integral(2*max(0, x - 1) - x)", -1.5),
    "a squared hinge": (LINE + "minimize integral(u^2) + max(0, 1 - final(x))^2", 1 / 3),
    "a squared hinge on the way": (SLOW + "minimize integral(max(0, 1 - x)^2)", 1 / 3),
    "an end on the kink": (LINE + "minimize integral(u^2) + 5*abs(final(x) - 1)", 0.5),
    "a waypoint on the kink": (LINE + "minimize integral(u^2) + at(1, 5*abs(x - 1))", 1),
    "nested": (LINE + "minimize integral(u^2) + 9*final(max(abs(x - 3) - 1, 0))", 2),
    "a clipped reward": (LINE + "maximize 3*final(clip(x, -5, 1)) - integral(u^2)", 2.5),
    "the lesser of two": (PLANE + "maximize final(min(x[1], 2*x[2])) - integral(u @ u)", 0.2),
    "a 1-norm": (PLANE + "minimize integral(sum(abs(u)) + u @ u/2) - final(3*x[1] + x[2]/2)", -2),
    "an inf-norm": (PLANE + "minimize integral(max(abs(u))^2) - final(x[1] + x[2])", -1),
    "a 1-norm limit": (PLANE + "require sum(abs(u)) <= 1; maximize final(2*x[1] + x[2])", 2),
    "a diamond": (PLANE + "require sum(abs(x)) <= 1; minimize integral(u @ u) - final(6*x[1] + x[2])", -5),
    "the other sign": (SLOW + "guess u = 0.5; maximize integral(abs(x))", 2),
    "steps": (STEPS + "minimize total(abs(x) + abs(u)/2) + final(abs(x))", 7.5),
    "many limits at the last step": (
        "time t in 0..2; state x[8] = 0; control u[8]; next(x) = x + u; require sum(abs(x)) <= 1; "
        "minimize total(u @ u) - 9*final(x[1])",
        -8.5,
    ),
    "the length of a thrust": (
        "time t in [0, 3]; state x[2] = 0, v[2] = 0; control u[2]; x' = v; v' = u; "
        "require final(x) == [0.6, 0.8], final(v) == [0, 0], norm(u) <= 1; minimize integral(norm(u))",
        FUEL,
    ),
    "fuel and time": (
        CART.replace("time t in [0, 3]", "variable T; time t in [0, T]")
        + PARKED
        + "minimize T + integral(abs(u))",
        2 * math.sqrt(3),
    ),
    "work": (CART + PARKED + "minimize integral(abs(u*v))", (FUEL / 2) ** 2),
    "a family of integrals": (
        PLANE + "require final(x) == [1, -2]; minimize sum(i*integral(abs(u[i]) + u[i]^2) for i in 1..2)",
        14,
    ),
    "the greater of two costs": (LINE + "minimize max(2*integral(u^2), (final(x) - 2)^2)", 1),
    "a battery with losses": (
        "time t in 0..3; state s in [0, 9] = 0; control u in [-3, 3]; "
        "next(s) = s + 0.8*max(u, 0) + min(u, 0); "
        "minimize total((1 + 2*t) * max(0, 2 + u))",
        5 + 3 * 1.6,
    ),
    "burning fuel would pay": (
        SLOW + "state m = 0; m' = abs(u); require final(x) == 1; minimize integral(u^2) - final(m)/2",
        0,
    ),
}


def solve(text):
    return ocdsl.parse(text.replace("; ", "\n")).solve("direct")


@pytest.mark.parametrize("name", EXACT)
def test_closed_forms(name):
    text, exact = EXACT[name]
    solution = solve(text)
    assert abs(solution.objective - exact) <= solution.error <= 1e-5 * max(1, abs(exact))


@pytest.mark.parametrize("seed", range(4))
def test_random_one_norms_agree_with_a_linear_program(seed):
    rng, steps = np.random.default_rng(seed), 5
    a, b, start = (rng.uniform(-1, 1, shape).round(3) for shape in ((2, 2), (2, 2), 2))
    solution = solve(
        f"param A = {a.tolist()}, B = {b.tolist()}; time t in 0..{steps}; state x[2] = {start.tolist()}; "
        "control u[2] in [-0.2, 0.3]; next(x) = A @ x + B @ u; "
        "minimize total(sum(abs(x)) + sum(abs(u))/5) + final(sum(abs(x)))"
    )
    powers = [np.linalg.matrix_power(a, k) for k in range(steps + 1)]
    response = np.block([[powers[k - j] @ b * (j <= k) for j in range(steps)] for k in range(steps)])
    unit = np.eye(2 * steps)
    program = linprog(
        np.repeat([0.2, 0.2, 1, 1], 2 * steps),
        A_eq=np.hstack([-response, response, unit, -unit]),
        b_eq=np.concatenate([power @ start for power in powers[1:]]),
        bounds=[(0, limit) for limit in (0.3, 0.2, None, None) for _ in range(2 * steps)],
    )
    assert abs(solution.objective - program.fun - abs(start).sum()) <= solution.error <= 1e-5


def test_the_answer_is_in_the_users_terms():
    solution = solve(EXACT["least fuel"][0])
    assert list(solution.trajectory) == ["x", "v", "u"]
    assert list(solution.control) == list(solution.control_error) == ["u"]
    assert solution.terms == pytest.approx({"integral(abs(u))": FUEL})
    assert solution.diagnostics["switch_times"] == pytest.approx([FUEL / 2, 3 - FUEL / 2], abs=1e-5)
    assert set(np.round(solution["u"], 4)) == {-1, 0, 1}
    assert solution.costate["x"] == pytest.approx(-2 / math.sqrt(5), abs=1e-4)


def test_a_failure_is_in_the_users_terms():
    with pytest.raises(ocdsl.SolveError, match=r"the bounds of 'u' \(line 3\)") as caught:
        solve(SLOW + "require final(x) == 5; minimize integral(abs(u))")
    assert list(caught.value.solution.trajectory) == ["x", "u"]

from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar
from scipy.stats import norm

import ocdsl
from ocdsl.methods.grid.hjb.solve import Solver
from ocdsl.methods.grid.lattice import Lattice

PROBLEMS = Path(__file__).parents[2] / "problems"
WIENER = "noise W ~ wiener(1)"


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def on_lattice(text, lower, upper, counts, end="open", threads=None):
    lattice = Lattice(np.array(lower, float), np.array(upper, float), counts, ((end, end),) * len(counts))
    solver = Solver(parsed(text).model, threads, lambda *_: None)
    return lattice, solver(lattice, np.linspace(0, 1, 5))


CLOSED_FORMS = {
    "concave kink": (
        "time t in [0, 1]; state x = 0; control u; x' = u; minimize integral(u^2/2) - final(abs(x))",
        -0.5,
    ),
    "bang-bang": (
        "time t in [0, 2*pi]; state x = 0; state v = 0; control u in [-1, 1]; x' = v; v' = u - x; "
        "maximize final(x)",
        4,
    ),
    "searched, unbounded": (
        "time t in [0, 1]; state x = 0; control u; x' = u; minimize integral(u^4/4) + final((x - 2)^2/2)",
        0.75,
    ),
    "searched, two wells": (
        "time t in [0, 1]; state x = 0; control u in [-2, 3]; x' = u; "
        "minimize integral(min((u + 1)^2, (u - 2)^2 + 0.5)) - final(x)",
        -1.75,
    ),
    "finite controls": (
        "time t in [0, 1]; state x = 2; control u in {-1, 0, 0.5}; x' = u; minimize integral(x^2)",
        7 / 3,
    ),
    "coupled, bounded": (
        "time t in [0, 1]; state x = 0; control a in [-1, 1]; control b; x' = a; "
        "minimize integral(a^2 + a*b + b^2) + final(3*x)",
        -2.25,
    ),
    "risk": (
        f"time t in [0, 1]; state x = 1; control u; {WIENER}; dx = u*dt + dW; "
        "minimize risk_sensitive(0.5, integral(u^2/2) + final(x^2))",
        0.5 + np.log(2),
    ),
    "first exit": (
        f"time t in [0, inf]; state x in [-1, 1] = 0.2; control u; {WIENER}; dx = u*dt + dW; "
        "stop when abs(x) >= 1; minimize integral(u^2/2 + 2)",
        np.log(np.cosh(2) / np.cosh(0.4)),
    ),
    "exit within a horizon": (
        f"time t in [0, 1]; state x = 0; {WIENER}; dx = dW; stop when abs(x) >= 0.9; "
        "minimize final(1 + x^2 - t)",
        1,
    ),
    "perpetual stopping": (
        f"time t in [0, inf]; state x = 1; control e in {{0, 1}}; {WIENER}; dx = dW; stop when e == 1; "
        "maximize final(exp(-t/8)*x)",
        2 * np.exp(-0.5),
    ),
    "reflecting": (
        f"time t in [0, inf]; state x in [0, 1] reflecting = 0.2; {WIENER}; dx = -dt + dW; "
        "minimize average(x)",
        0.5 - 1 / (np.e**2 - 1),
    ),
    "Merton, logarithmic": (
        f"time t in [0, 1]; state w in [0, inf] = 1; control p in [0, 2]; {WIENER}; "
        "dw = w*(0.02 + 0.06*p)*dt + 0.3*p*w*dW; maximize final(log(w))",
        0.04,
    ),
    "eating a cake": (
        "time t in [0, inf]; state k in [0, inf] = 1; control c in [0, inf]; k' = -c; "
        "maximize integral(exp(-t/2)*log(c))",
        2 * np.log(0.5) - 2,
    ),
    "average, unstable": (
        f"time t in [0, inf]; state x = 0; control u; {WIENER}; dx = (x + u)*dt + dW; "
        "minimize average((x^2 + u^2)/2)",
        (1 + 2**0.5) / 2,
    ),
    "speed limit": (
        "time t in [0, inf]; state x = 2; state v in [-0.7, 0.7] = 0; control u in [-1, 1]; x' = v; v' = u; "
        "stop when x <= 0; minimize integral(1)",
        0.7 + (2 - 0.7**2 / 2) / 0.7,
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms_lie_within_the_error(name):
    text, exact = CLOSED_FORMS[name]
    solution = parsed(text).solve("hjb")
    assert abs(solution.objective - exact) <= solution.error + 1e-7 < 3e-3 * max(1, abs(exact))


AGREEMENTS = {
    "correlated noise, coupled controls": (
        "riccati",
        "time t in [0, 1]; state x[2] = [1, 0]; control u[2]; noise W[2] ~ wiener([[1, 0.8], [0.8, 1]]); "
        "dx = u*dt + dW; minimize integral(u@u + u[1]*u[2] + (x[1] + x[2])^2)",
    ),
    "control-dependent noise": (
        "riccati",
        f"time t in [0, 1]; state x = 1; control u; {WIENER}; dx = u*dt + (u + 0.3*x)*dW; "
        "minimize integral(u^2/2 + x^2) + final(x^2)",
    ),
    "discounted, degenerate": (
        "riccati",
        f"time t in [0, inf]; state x = 1; state v = 0; control u; {WIENER}; dx = v*dt; dv = u*dt + 0.7*dW; "
        "minimize integral(exp(-0.2*t)*(u^2 + x^2))",
    ),
    "discounted from a later start": (
        "riccati",
        f"time t in [1, 2]; state x = 1; control u; {WIENER}; dx = (t*x + u)*dt + dW; "
        "minimize integral(exp(-t)*(u^2 + x^2))",
    ),
    "average": (
        "riccati",
        f"time t in [0, inf]; state x = 1; control u; {WIENER}; dx = (x + u)*dt + dW; "
        "minimize average(u^2 + x^2)",
    ),
    "wall": (
        "direct",
        "time t in [0, 2]; state x in [0.5, inf] = 1; control u; x' = u; minimize integral(u^2 + x^2)",
    ),
}


@pytest.mark.parametrize("name", AGREEMENTS)
def test_other_methods_agree(name):
    method, text = AGREEMENTS[name]
    found, other = parsed(text).solve("hjb"), parsed(text).solve(method)
    assert abs(found.objective - other.objective) <= found.error + other.error + 1e-7 < 5e-3
    assert found.control["u"] == pytest.approx(other.control["u"], abs=1e-2)


def test_four_states_on_any_number_of_threads():
    text = (
        "time t in [0, 1]; state x[2] = [0.5, 0]; state v[2] = [0, 0.5]; control u[2]; "
        "noise W[2] ~ wiener(0.1); dx = v*dt; dv = u*dt + dW; minimize integral(u@u + x@x)"
    )
    one, two = (on_lattice(text, [-1.5] * 4, [1.5] * 4, (13,) * 4, threads=n)[1].values for n in (1, 2))
    assert np.array_equal(one, two)
    assert one[0, 8, 6, 6, 8] == pytest.approx(parsed(text).solve("riccati").objective, rel=1e-3)


def orders(errors):
    return np.log2(np.divide(errors[:-1], errors[1:]))


def test_second_order_with_noise():
    """exp(-J) solves the heat equation."""
    text = (
        f"time t in [0, 1]; state x in [0, 2*pi] periodic = 0; control u; {WIENER}; dx = u*dt + dW; "
        "minimize integral(u^2/2) - final(log(2 + cos(x)))"
    )
    runs = [on_lattice(text, [0], [2 * np.pi], (n,), "periodic") for n in (64, 128, 256)]
    errors = [abs(t.values[0] + np.log(2 + np.exp(-0.5) * np.cos(at.axes[0]))).max() for at, t in runs]
    assert (orders(errors) > 1.85).all()


def test_more_than_second_order_without_noise():
    """Against the Hopf-Lax formula."""
    text = (
        "time t in [0, 1]; state x in [0, 2*pi] periodic = 0; control u; x' = u; "
        "minimize integral(u^2/2) + final(cos(x)/2)"
    )
    errors = []
    for count in (64, 128, 256):
        lattice, tables = on_lattice(text, [0], [2 * np.pi], (count,), "periodic")
        x = end = lattice.axes[0]
        for _ in range(60):
            end = x + np.sin(end) / 2
        errors.append(abs(tables.values[0] - (end - x) ** 2 / 2 - np.cos(end) / 2).mean())
    assert (orders(errors) > 2.4).all()


def test_second_order_up_to_a_curved_exit():
    text = (
        "time t in [0, inf]; state x[2] = [0, 0]; noise W[2] ~ wiener(1); dx = dW; stop when x@x >= 1; "
        "minimize integral(1)"
    )
    runs = [on_lattice(text, [-1.13] * 2, [1.21] * 2, (n, n)) for n in (21, 41, 81)]
    errors = [abs(t.values.ravel() - np.maximum(1 - (at.points**2).sum(1), 0) / 2).mean() for at, t in runs]
    assert orders(errors).mean() > 1.8


def test_minimum_time():
    def arrival(switch):
        """Full thrust, then full braking until the target; or a long time if that misses it."""
        t = np.linspace(0, 2, 2001)

        def gap(t):
            return np.hypot(1 - switch**2 / 2 - switch * t + t**2 / 2, t - switch) - 0.2

        inside = t[gap(t) < 0]
        return switch + brentq(gap, 0, inside[0]) if len(inside) else 9

    exact = minimize_scalar(arrival, bounds=(0.93, 1.05)).fun
    solution = ocdsl.load(PROBLEMS / "minimum_time_grid.oc").solve()
    assert abs(solution.objective - exact) <= min(solution.error, 0.015)
    assert solution.control["u"] == pytest.approx(-1)


def test_american_put():
    solution = ocdsl.load(PROBLEMS / "optimal_stopping.oc").solve()
    assert solution.objective == pytest.approx(4.4867, abs=2e-3)
    assert solution.control["exercise"] == 0


def test_the_pendulum_costs_what_its_policy_pays():
    solution = ocdsl.load(PROBLEMS / "noisy_pendulum.oc").solve(points=97)
    assert solution.diagnostics["policy_cost"] == pytest.approx(solution.objective, rel=0.02)
    assert solution.objective < 10  # hanging still costs 12


STEERED = f"time t in [0, 1]; state x = 0; control u{{}}; {WIENER}; dx = u*dt + dW; minimize {{}}"


@pytest.mark.parametrize(("bound", "edge"), [(1, 1), (0.5, 0.3)])
def test_the_error_covers_a_step_in_the_final_cost(bound, edge):
    solution = parsed(STEERED.format(f" in [-{bound}, {bound}]", f"final(x < {edge})")).solve("hjb")
    assert abs(solution.objective - norm.cdf(edge - bound)) < solution.error < 0.01


@pytest.mark.parametrize(("stop", "paths"), [("", 1), ("; stop when x >= 1", 2)])
def test_a_step_in_the_final_cost_under_an_unbounded_control(stop, paths):
    """exp(-J) is a mean over free paths, and twice as many touch 1 as end above it."""
    text = STEERED.format("", "integral(u^2/2) + final(3 if x < 1 else 0)") + stop
    solution, chance = parsed(text).solve("hjb", points=513), paths * norm.sf(1)
    assert abs(solution.objective + np.log(chance + (1 - chance) * np.exp(-3))) < solution.error < 0.03


def test_a_step_in_the_final_cost_counts_for_its_share_of_a_cell():
    text = "time t in [0, 1]; state x = 0; control u in [-1, 1]; x' = u; minimize final(x < 0.525)"
    assert on_lattice(text, [0], [1], (11,))[1].values[-1, 4:7] == pytest.approx([1, 0.75, 0])


def test_a_final_cost_whose_pieces_meet_is_no_jump():
    solution = parsed(STEERED.format("", "integral(u^2/2) + final(x^2 if x > 0 else 0)")).solve("hjb")
    assert abs(solution.objective + np.log((1 + 3**-0.5) / 2)) < solution.error < 0.002


PLANE = "state x = 0; state y = {}; control a; control b; x' = a; y' = b; time t in [0, 1]"
FORCE = "time t in [0, 2]; state x = 0; state v = 1; x' = v; v' = u; minimize integral(u^2/2)"
CONSTRAINED = {
    "round an obstacle": (
        "time t in [0, inf]; state x = 0; state y = 0; control a in [-pi, pi]; x' = cos(a); y' = sin(a); "
        "require (x - 1)^2 + y^2 >= 0.25; stop when x >= 2; minimize integral(1); "
        "domain x in [-0.3, 2.2], y in [-1, 1]",
        0.75**0.5 + np.pi / 12 + 1,
        0.08,
    ),
    "either side of a block": (
        f"{PLANE.format(0)}; require x <= 0.5 or y >= 0.25; minimize integral((a^2 + b^2)/2) - final(x); "
        "domain x in [-0.2, 1.4], y in [-0.2, 0.8]",
        np.hypot(0.5, 0.25) - 1,  # a path of length 1, by the corner
        0.05,
    ),
    "a position, under a force": (
        f"{FORCE}; control u; require x <= 0.5; domain x in [-0.1, 0.5], v in [-0.5, 1.3]",
        4 / 9,
        0.05,
    ),
    "spending a share of wealth": (
        f"time t in [0, 1]; state w in [0, inf] = 1; control c in [0, inf]; {WIENER}; "
        "dw = -c*dt + 0.3*w*dW; require c <= w/4; maximize integral(sqrt(c))",
        (1 - np.exp(-1.09 / 8)) * 4 / 1.09,
        1e-4,
    ),
    "controls in a disc": (
        "time t in [0, 1]; state x = 1; control a; control b; x' = a + 2*b; require a^2 + b^2 <= x^2; "
        "maximize final(log(x)); domain x in [0.9, 10]",
        5**0.5,
        0.02,
    ),
    "a finite control, allowed late": (
        "time t in [0, 1]; state x = 0; control u in {1, 2}; x' = u; require u == 1 or x >= 0.5; "
        "maximize final(x); domain x in [-0.1, 1.6]",
        1.5,
        0.12,
    ),
}


@pytest.mark.parametrize("name", CONSTRAINED)
def test_constraints_against_closed_forms(name):
    text, exact, most = CONSTRAINED[name]
    solution = parsed(text).solve("hjb", points=97)
    assert abs(solution.objective - exact) <= solution.error + 1e-7 < most


@pytest.mark.parametrize(
    ("lines", "points", "most"),
    [
        ("x' = u; require x >= 1.5*sin(pi*t/2); minimize integral(u^2 + x^2)", 513, 0.15),
        (
            "control b; x' = u + b; require u + 2*b <= 2 - x; minimize integral(u^2 + b^2) - final(4*x)",
            65,
            1e-3,
        ),
    ],
)
def test_constraints_against_direct(lines, points, most):
    problem = parsed(f"time t in [0, 2]; state x = 1; control u; {lines}")
    found, other = problem.solve("hjb", points=points), problem.solve("direct")
    assert abs(found.objective - other.objective) <= found.error + other.error + 1e-7 < most


def test_the_error_covers_an_edge_that_stays_on_one_point_as_the_grid_is_refined():
    text = (
        "time t in [0, 2]; state x = 0; control u; x' = u; require t < 1 or x >= 1; "
        "minimize integral(u^2/2); domain x in [-1.05, 3.15]"
    )
    solution = parsed(text).solve("hjb", points=385)
    assert abs(solution.objective - 0.5) < solution.error < 0.03
    with pytest.raises(ocdsl.SolveError, match="edge leaves an error"):
        parsed(text).solve("hjb", points=385, tol=0.02)


LINE = "time t in [0, 1]; state x = 0; control u; x' = u; minimize integral(u^2/2) + final((x - 2)^2)"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{LINE}; require x^2 >= 1e-4", "the start breaks"),
        (f"{LINE}; require abs(x - 0.5123) >= 1e-4", "between the points"),
        (f"{FORCE}; control u in [-1, 1]; require x <= 0.3", "above tol"),
    ],
)
def test_a_broken_constraint_is_no_answer(text, reason):
    with pytest.raises(ocdsl.SolveError, match=reason):
        parsed(text).solve("hjb", points=49)


SLANTED = f"time t in [0, 1]; state x = 0; state y = 0; {WIENER}; dx = dW; dy = {{}}*dW; minimize final({{}})"


def test_noise_along_a_diagonal_leaves_a_ridge_along_it_alone():
    text = SLANTED.format(-1, "abs(x + y)")
    assert on_lattice(text, [-7, -7], [7, 7], (57, 57))[1].values[0, 28, 28] == pytest.approx(0, abs=1e-5)


def test_slanted_noise_converges_at_a_kink_and_keeps_second_order_elsewhere():
    def errors(cost, exact):
        runs = (
            on_lattice(SLANTED.format(0.6, cost), [-5, -5], [5, 5], (n + 1,) * 2)[1] for n in (32, 64, 128)
        )
        return [abs(t.values[0][tuple(np.array(t.values[0].shape) // 2)] - exact) for t in runs]

    assert (orders(errors("abs(0.6*x - y)", 0)) > 0.4).all()
    assert (orders(errors("cos(x + y/2)", np.exp(-(1.3**2) / 2))) > 1.8).all()


def test_noise_may_run_along_a_constraint():
    text = SLANTED.format(1, "x^2") + "; require x - y <= 1"
    assert parsed(text).solve("hjb", points=49).objective == pytest.approx(1, abs=0.02)


def test_implicit_steps_where_noise_makes_explicit_ones_too_short():
    solution = ocdsl.load(PROBLEMS / "log_state.oc").solve("hjb", points=385)
    assert abs(solution.objective - 1.417335) < solution.error < 0.01


def test_breakdown_is_reported_with_its_time():
    with pytest.raises(ocdsl.SolveError, match=r"infinite near time 0\.5") as raised:
        parsed(CLOSED_FORMS["risk"][0].replace("0.5,", "2,")).solve("hjb")
    assert raised.value.status == "infinite"


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("time t in [0, 1]; x' = u; minimize final(x^2)", "enters linearly"),
        ("time t in [0, 1]; x' = u; minimize integral(x^2 - u^2)", "falls without limit"),
        ("time t in [0, inf]; x' = u; minimize integral(x^2 + u^2)", "no discount"),
        ("time t in [0, inf]; x' = u*t; minimize integral(exp(-t)*u^2)", "depend on time"),
        ("time t in [0, 1]; x' = u; stop when x == 0; minimize integral(u^2)", "no width"),
        ("time t in [0, 1]; x' = u; stop when x >= t + 2; minimize integral(u^2)", "depends on time"),
        ("time t in [0, 1]; x' = u; require final(x) == 0; minimize integral(u^2)", "constraint"),
        (
            f"time t in [0, 1]; {WIENER}; dx = u*dt + dW; require x >= 0; minimize integral(u^2)",
            "across its bound.*linear_bellman",
        ),
        (
            f"time t in [0, 1]; {WIENER}; dx = u*dt + dW; require x^2 >= t; minimize integral(u^4)",
            "across this constraint",
        ),
        ("time t in [0, 1]; x' = u; require u == x; minimize integral(u^2)", "equality"),
        ("time t in [0, inf]; x' = u; require x <= 1 + t; minimize integral(exp(-t)*u^2)", "depends on time"),
    ],
)
def test_refusals(lines, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason):
        parsed(f"state x = 1; control u; {lines}").solve("hjb")

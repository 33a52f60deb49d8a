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


def test_a_step_in_the_final_cost_is_refused_if_the_control_is_unbounded():
    problem = parsed(STEERED.format("", "integral(u^2/2) + final(3 if x < 1 else 0)"))
    with pytest.raises(ocdsl.ProblemError, match="final cost jumps"):
        problem.solve("hjb")
    exact = -np.log(norm.sf(1) + norm.cdf(1) * np.exp(-3))
    assert problem.solve().objective == pytest.approx(exact, rel=0.01)


def test_a_final_cost_whose_pieces_meet_is_no_jump():
    solution = parsed(STEERED.format("", "integral(u^2/2) + final(x^2 if x > 0 else 0)")).solve("hjb")
    assert abs(solution.objective + np.log((1 + 3**-0.5) / 2)) < solution.error < 0.002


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
            "across its bound",
        ),
    ],
)
def test_refusals(lines, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason):
        parsed(f"state x = 1; control u; {lines}").solve("hjb")

"""Derivations against finite differences, searches and published closed forms."""

import itertools
import math

import numpy as np
import pytest
import sympy as sp
from scipy.integrate import solve_ivp
from scipy.optimize import fsolve, minimize

import ocdsl
from ocdsl.derive.structure import cost
from ocdsl.derive.symbolic.algebra import unrolled


def derive(text, form=None, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params).derive(form)


def number(d, expr, **point):
    """At the params' values and this point, whose arrays count from 1."""
    known = dict(d.values)
    for name, array in point.items():
        for at, value in np.ndenumerate(array):
            known[d.symbols[name][tuple(k + 1 for k in at)] if at else d.symbols[name]] = value
    return float(unrolled(sp.S(expr)).xreplace({s: sp.Float(v) for s, v in known.items()}))


def element(found, base, k):
    """Entry k of a family that is filed by single elements and by the index i."""
    i = sp.Symbol("i")
    return found[base[k]] if base[k] in found else found[base[i]].xreplace({i: sp.Integer(k)})


COSTATES = {
    "lets": "param l = 0.5, g = 9.81; state q = 0, w = 0; control f; let F = f + l*w^2*sin(q); "
    "let M = l*(1 + sin(q)^2*exp(q/(2 + cos(w)))); q' = w; w' = -(g*sin(q) + cos(q)*F)/M; "
    "minimize integral(f^2 + t*M)",
    "heat": "param n = 9; state x[n] = 0; control u; x[1]' = x[2] - 2*x[1] + u; "
    "x[i]' = x[i+1] - 2*x[i]^3 + x[i-1] for i in 2..n-1; x[n]' = x[n-1] - x[n]; "
    "minimize integral(sum((x - 1)^2) + x[4]*u^2)",
    "matrices": "param A = [[sin(i*j + i) for j in 1..5] for i in 1..5], Q = A @ transpose(A), G = 2*A; "
    "state x[5] = 0; control u[5]; x' = A @ x + u; minimize integral(x @ Q @ x + x @ G @ x + u @ u)",
    "pairs": "state x[5] = 0; control u[5]; x[i]' = u[i] + x[mod(i, 5) + 1]^2 for i in 1..5; "
    "minimize integral(u @ u + sum(1/(1 + (x[i] - x[j])^2) for i in 1..5, j in 1..5 if i < j))",
}


@pytest.mark.parametrize("name", COSTATES)
def test_the_hamiltonian_and_the_costate_equations(name):
    problem = ocdsl.parse(f"time t in [0, 1]; {COSTATES[name]}".replace("; ", "\n"))
    model, d, rng = problem.model, problem.derive("pmp"), np.random.default_rng(1)
    point = {s: rng.uniform(0.2, 1, s.shape) for s in (model.time.symbol, *model.x, *model.u)}
    costates = {x: rng.uniform(-1, 1, x.shape) for x in model.x}

    def hamiltonian(moved):
        at = model.at(point | moved)
        return at(cost(model).running) + sum(
            np.sum(costates[s.symbol] * at(s.dynamics[0].rate)) for s in model.states
        )

    named = {s.name: v for s, v in point.items()} | {f"p_{x.name}": v for x, v in costates.items()}
    assert number(d, d.hamiltonian, **named) == pytest.approx(hamiltonian({}))
    for x in model.x:
        p = d.symbols[f"p_{x.name}"]
        for k, step in enumerate(1e-6 * np.eye(x.size).reshape(x.size, *x.shape)):
            slope = (hamiltonian({x: point[x] + step}) - hamiltonian({x: point[x] - step})) / 2e-6
            rate = element(d.costate_equations, p, k + 1) if x.shape else d.costate_equations[p]
            assert number(d, rate, **named) == pytest.approx(-slope, abs=1e-7)


@pytest.mark.parametrize(
    ("within", "rate", "running", "grid"),
    [
        ("in [-1, 1]", "u", "x^2", (-1, 1)),
        ("in [0.5, 2]", "x*u", "u", (0.5, 2)),
        ("", "3*u", "(u - x)^2", (-9, 9)),
        ("in [-0.3, 1]", "u", "k*u^2*exp(x)", (-0.3, 1)),
        ("in [0, inf]", "u", "u^2", (0, 9)),
        ("in [-1, 2]", "u", "-u^2", (-1, 2)),
        ("in [-1, 2]", "u^2 + x*u", "u^2/3", (-1, 2)),
        ("in [-1, 2]", "u", "abs(u)", (-1, 2)),
        ("in [0.5, 2]", "u", "abs(u)", (0.5, 2)),
        ("", "u", "abs(u) + u^2", (-9, 9)),
        ("in [-pi, pi]", "cos(u)", "x*sin(u)", (-math.pi, math.pi)),
        ("in [0, pi]", "cos(u)", "x*sin(u)", (0, math.pi)),
        ("in [-1, 2.5]", "sin(x - u)", "k*cos(x - u)", (-1, 2.5)),
        ("in [-1, 1]", "u", "u^4", (-1, 1)),
        ("in [0, 3]", "u", "exp(k*u) - 3*u", (0, 3)),
        ("in [0.1, inf]", "u", "3*u - log(u)", (0.1, 9)),
        ("in [0, inf]", "u", "3*u - sqrt(u)", (0, 9)),
        ("", "u", "3*sqrt(k + u^2)", (-9, 9)),
        ("in {-1, 0, 2}", "u", "u^2", [-1, 0, 2]),
        ("in 0..3", "u", "x*u", [0, 1, 2, 3]),
        ("in [-1, 1]", "u", "(k - 2)*u^2", (-1, 1)),
    ],
)
def test_the_law_minimises_the_hamiltonian(within, rate, running, grid):
    d = derive(
        f"param k = 2; time t in [0, 1]; state x = 0; control u {within}; x' = {rate}; "
        f"minimize integral({running})"
    )
    x, u, p, slope = (d.symbols[name] for name in ("x", "u", "p_x", "J_x"))
    hamiltonian = sp.lambdify((x, p, u), d.hamiltonian.subs(d.values))
    law = sp.lambdify((x, p), d.control[u].subs(d.values), "math")
    least = sp.lambdify((x, slope), d.hjb_minimized.rhs.subs(d.values), "math")
    values = np.array(grid) if isinstance(grid, list) else np.linspace(*grid, 200_001)
    for at in np.random.default_rng(2).uniform(-2, 2, (25, 2)):
        searched = hamiltonian(*at, values)
        assert law(*at) == pytest.approx(values[searched.argmin()], abs=2e-4)
        assert least(*at) == pytest.approx(searched.min(), abs=1e-4)


@pytest.mark.parametrize("m", [2, 5])
@pytest.mark.parametrize("weight", ["u @ R @ u", "u @ R @ u + 2*sum(u)^2 + u[1]"])
def test_coupled_controls(m, weight):
    d = derive(
        f"param R = eye({m}) + ones({m}, {m})/3, b = linspace(1, 2, {m}); time t in [0, 1]; state x = 0; "
        f"control u[{m}]; x' = b @ u; minimize integral({weight})"
    )
    hamiltonian = lambda u: number(d, d.hamiltonian, u=u, p_x=0.7)  # noqa: E731
    best = np.array([number(d, element(d.control, d.symbols["u"], k + 1), p_x=0.7) for k in range(m)])
    for step in 1e-3 * np.eye(m):
        assert hamiltonian(best + step) == pytest.approx(hamiltonian(best - step), abs=1e-12)
    assert number(d, d.hjb_minimized.rhs, J_x=0.7) == pytest.approx(hamiltonian(best))


def test_controls_that_share_a_limit_on_their_length():
    d = derive(
        "time t in [0, 1]; state x = 0, y = 0; control u[2]; x' = u[1]; y' = 2*u[2]; require norm(u) <= 3; "
        "minimize final(x + y)"
    )
    best = [number(d, law, p_x=3, p_y=-2) for law in d.control.values()]
    assert best == pytest.approx([-1.8, 2.4])
    assert number(d, d.hjb_minimized.rhs, J_x=3, J_y=-2) == pytest.approx(-15)


def test_the_conditions_on_variables_are_the_gradient_of_the_cost():
    """With nothing to steer, each condition's left side is the derivative of the cost by its variable."""
    d = derive(
        "variable t0, t1, T, c, x0; time t in [t0, T]; state x = x0^2; phase early until t1, late; "
        "x' = c*sin(x) + t during early; x' = -x*c^2 during late; jump x = x^2*c + t after early; "
        "minimize integral(x^2*c)/T + final(t*x^2) + initial(x*c) + at(1.5, x^3)",
        "pmp",
    )
    s = d.symbols
    t, x, p = s["t"], s["x"], s["p_x"]

    def run(v):
        def flow(rates, start, end, first):
            f = sp.lambdify((t, (x, p)), [sp.S(rate).subs(v) for rate in rates])
            return solve_ivp(f, (start, end), first, rtol=1e-11, atol=1e-12, dense_output=True).sol

        t0, t1, T, c, x0 = (v[s[name]] for name in ("t0", "t1", "T", "c", "x0"))
        early = flow([s["c"] * sp.sin(x) + t, x**2 * s["c"]], t0, t1, [x0**2, 0])
        late = flow([-x * s["c"] ** 2, x**2 * s["c"]], t1, T, [early(t1)[0] ** 2 * c + t1, early(t1)[1]])
        return late(T)[1] / T + T * late(T)[0] ** 2 + x0**2 * c + late(1.5)[0] ** 3, early, late

    v = {s["t0"]: 0.1, s["t1"]: 0.8, s["T"]: 2.0, s["c"]: 0.6, s["x0"]: 0.9}
    _, early, late = run(v)
    known = v | {s["w_I1"]: 1 / 2.0, s["I1"]: late(2)[1]}
    known |= {s["x(T)"]: late(2)[0], s["x(3/2)"]: late(1.5)[0], s["x(t1)"]: early(0.8)[0]}
    given = {e.lhs: e.rhs for e in d.transversality if e.lhs.is_Symbol}
    arcs = [("late", late, 2.0, 1.5, "T", "(3/2)⁺"), ("late", late, 1.5, 0.8, "(3/2)⁻", "t1⁺")]
    arcs += [("early", early, 0.8, 0.1, "t1⁻", "t0")]
    area = 0
    for phase, path, end, start, last, first in arcs:
        H = d.hamiltonian[phase].subs(s["w_I1"], 0.5)
        f = sp.lambdify((t, x, p), [e.subs(known) for e in (d.costate_equations[phase][p], H.diff(s["c"]))])
        known[s[f"p_x({last})"]] = at_end = float(given[s[f"p_x({last})"]].subs(known))
        back = solve_ivp(lambda time, y: f(time, path(time)[0], y[0]), (end, start), [at_end, 0], rtol=1e-11)  # noqa: B023
        known[s[f"p_x({first})"]], area = back.y[0, -1], area - back.y[1, -1]
        for name, time, costate in ((last, end, at_end), (first, start, back.y[0, -1])):
            known[s[f"H({name})"]] = H.subs(v | {t: time, x: path(time)[0], p: costate})
    conditions = [e.lhs for e in d.transversality if e.rhs == 0]
    for variable, condition in zip(v, conditions, strict=True):
        integrals = [e for e in sp.Add.make_args(condition) if type(e).__name__ == "Integral"]
        derived = float((condition - sp.Add(*integrals)).subs(known)) + area * bool(integrals)
        slope = (
            run(v | {variable: v[variable] + 1e-4})[0] - run(v | {variable: v[variable] - 1e-4})[0]
        ) / 2e-4
        assert derived == pytest.approx(slope, rel=1e-4), variable


def test_a_free_final_time_that_is_also_a_gain():
    d = derive(
        "variable T; time t in [0, T]; state x = 0; control u; x' = T*u; require final(x) == 1; "
        "minimize T + integral(u^2/2)",
        "pmp",
    )
    T, u, p = (d.symbols[name] for name in ("T", "u", "p_x"))
    (integral,) = (e for e in d.transversality[-1].lhs.args if type(e).__name__ == "Integral")
    condition = d.transversality[-1].lhs.subs(
        {integral: T * integral.args[0], d.symbols["H(T)"]: d.hamiltonian}
    )
    equations = sp.lambdify([(T, p)], [e.subs(u, d.control[u]) for e in (condition, T * T * u - 1)])
    assert fsolve(equations, [1, -1])[0] == pytest.approx(1.106682, abs=1e-6)


def test_the_discrete_principle_holds_at_the_optimum():
    d = derive(
        "time t in 0..3; state x = 1; control u; next(x) = x + sin(x)*u - t/5; "
        "minimize total(u^2 + x^2) + final(x^4)",
        "pmp",
    )

    def path(us):
        return list(
            itertools.accumulate(enumerate(us), lambda x, k: x + math.sin(x) * k[1] - k[0] / 5, initial=1)
        )

    us = minimize(
        lambda us: us @ us + sum(x**2 for x in path(us)[:3]) + path(us)[3] ** 4, np.zeros(3), tol=1e-12
    ).x
    p = number(d, d.transversality[0].rhs, **{"x(3)": path(us)[3]})
    for t in (2, 1, 0):
        point = {"t": t, "x": path(us)[t], "u": us[t], "p_x(t + 1)": p}
        assert number(d, d.control[d.symbols["u"]], **point) == pytest.approx(us[t], abs=1e-6)
        p = number(d, d.costate_equations[d.symbols["p_x"]], **point)


SCALAR = "param T = 1; time t in [0, T]; state x = 1; control u; "
NOISY = "param nu = 1; noise W ~ wiener(nu); "


def test_the_spring(problems):
    d = ocdsl.load(problems / "spring.oc").derive("pmp")
    for t in (1, 4):
        found = [number(d, d.extremal[d.symbols[name]], t=t) for name in ("p_x", "p_v", "u")]
        assert found == pytest.approx([-math.cos(t), math.sin(t), -1 if t < math.pi else 1])


@pytest.mark.parametrize(
    ("text", "value", "control"),
    [
        (SCALAR + "param alpha = 2; x' = u; minimize integral(u^2/2) + final(alpha*x^2/2)", 1 / 3, -2 / 3),
        (SCALAR + NOISY + "dx = u*dt + dW; minimize integral(u^2/2) + final(x^2)", 0.882639, -2 / 3),
        (SCALAR + "x' = u; minimize integral(u^2/2 + x^2/2)", 0.380797, -math.tanh(1)),
        (SCALAR + "x' = u; maximize integral(x^2/2 - u^2/2)", -math.tan(1) / 2, math.tan(1)),
        (SCALAR + "x' = u; minimize integral(u^2/2) + final((x - 4)^2)", 3, 2),
        (
            SCALAR.replace("T = 1", "T = 2, Q = 1, R = 1")
            + NOISY
            + "dx = (x + u)*dt + dW; minimize integral((Q*x^2 + R*u^2)/2)",
            2.357772 / 2 + 1.463745,
            -2.357772,
        ),
        (
            SCALAR.replace("T = 1", "T = inf") + "x' = x + u; minimize integral(x^2 + u^2)",
            1 + 2**0.5,
            -1 - 2**0.5,
        ),
    ],
)
def test_closed_forms_of_one_state(text, value, control):
    d = derive(text)
    assert number(d, d.cost_to_go, t=0, x=1) == pytest.approx(value, abs=1e-6)
    assert number(d, d.policy[d.symbols["u"]], t=0, x=1) == pytest.approx(control, abs=1e-6)
    assert number(d, d.insert(d.hjb_minimized, J=d.cost_to_go), t=0.3, x=0.7) == pytest.approx(0, abs=1e-12)
    if "extremal" in d.results:
        assert number(d, d.extremal[d.symbols["u"]], t=0) == pytest.approx(control, abs=1e-6)


@pytest.mark.parametrize(
    "objective", ["integral(exp(-t/2)*((x - 1)^2 + u^2 + x*u))", "average((x - 1)^2 + u^2 + u)"]
)
def test_a_stationary_closed_form_solves_the_hjb_equation(objective):
    d = derive(
        "time t in [0, inf]; state x = 0; control u; noise W; dx = (1 - x + 2*u)*dt + (1 + x/3)*dW; "
        f"minimize {objective}"
    )
    residual = d.insert(d.hjb_minimized, J=d.cost_to_go).subs(d.riccati_solution)
    assert [number(d, residual, x=x) for x in (-1, 0, 2)] == pytest.approx([0, 0, 0], abs=1e-12)


def test_no_closed_form_is_given_past_an_escape():
    d = derive(SCALAR + "x' = u; minimize integral(u^2 - x^2)", "riccati", T=2)
    assert "cost_to_go" not in d.results
    assert "escapes to infinity" in d.text()


def test_the_least_energy_transfer():
    d = derive(
        "time t in [0, 1]; state x = 0, v = 0; control u; x' = v; v' = u; "
        "require final(x) == 1, final(v) == 0; minimize integral(u^2/2)"
    )
    assert sp.expand(d.extremal[d.symbols["u"]]) == 6 - 12 * d.symbols["t"]


@pytest.mark.parametrize(("sd", "value"), [(0, 38.019398), (1, 48.171940)])
def test_the_two_ovens(sd, value):
    d = derive(
        f"param a = 0.7, r = 10, goal = 5, sd = {sd}; time t in 0..2; state x = 1; control u; "
        "noise w ~ normal(0, sd); next(x) = (1 - a)*x + a*u + w; minimize total(u^2) + final(r*(x - goal)^2)",
        "bellman",
    )
    first = number(d, d.policy[0][d.symbols["u"]], x=1)
    second = number(d, d.policy[1][d.symbols["u"]], x=0.3 + 0.7 * first)
    assert [first, second, number(d, d.cost_to_go[0], x=1)] == pytest.approx(
        [1.626084, 5.420281, value], abs=1e-6
    )


def riccati_sides(d, **unknowns):
    """The right sides, by the name on the left, for these values of P, a and c."""
    known = {name: sp.ImmutableMatrix(value).subs(d.values) for name, value in d.matrices.items()}
    found = {}
    for e in d.riccati:
        given = {
            m: sp.ImmutableMatrix(unknowns[m.name])
            for m in e.rhs.atoms(sp.MatrixSymbol)
            if m.name in unknowns
        }
        scalars = {s: unknowns[s.name] for s in e.rhs.atoms(sp.Symbol) if s.name in unknowns}
        value = e.rhs.xreplace(known | given | scalars | d.values).doit()
        known[e.lhs] = value
        found[next(iter(e.lhs.atoms(sp.MatrixSymbol) or e.lhs.free_symbols - {d.symbols["t"]})).name] = (
            np.array(value, float)
        )
    return found


def test_riccati_with_multiplicative_noise():
    d = derive(
        "param A = [[0, 1], [-1, -0.2]], C = [[0.2, 0], [0.1, 0.3]]; time t in [0, 2]; state x[2] = [1, 0]; "
        "control u; noise W; dx = (A @ x + [0, u] + [0.1, -0.2])*dt + (C @ x + [0, 0.4*u] + [0.1, 0.3])*dW; "
        "minimize integral(x[1]^2/2 + x[2]^2/4 + u*([0.1, 0.2] @ x) + u^2/4) + final(x[1]^2 + x[2]^2/2)",
        "riccati",
    )

    def rates(_, y):
        found = riccati_sides(d, P=y[:4].reshape(2, 2), a=y[4:6], c=y[6])
        return np.concatenate([found[name].ravel() for name in "Pac"])

    y = solve_ivp(rates, (0, 2), [2, 0, 0, 1, 0, 0, 0], "DOP853", rtol=1e-7, atol=1e-9).y[:, -1]
    assert y[0] / 2 + y[4] + y[6] == pytest.approx(0.9144057, abs=1e-7)


def test_a_discrete_riccati_step_is_a_bellman_step():
    d = derive(
        "param k = 0.9; time t in 0..20; state x = 0, y = 0; control u; "
        "noise w ~ choice([0, 3], [0.25, 0.75]); "
        "noise e ~ bernoulli(0.5); next(x) = x + y + w*(x/2 + u + 1); next(y) = u - y/3 + 2 + e; "
        "minimize total(k^t*((x - w)^2 + (u - y)^2 + u + y))",
        "riccati",
    )
    P, a, c = np.array([[2, 0.5], [0.5, 1]]), np.array([0.3, -1]), 0.4
    found = riccati_sides(d, **{"P(t + 1)": P, "a(t + 1)": a, "c(t + 1)": c})

    def expected(x, y, u):
        total = 0
        for (w, chance), e in itertools.product([(0, 0.25), (3, 0.75)], [0, 1]):
            z = np.array([x + y + w * (x / 2 + u + 1), u - y / 3 + 2 + e])
            total += chance / 2 * ((x - w) ** 2 + (u - y) ** 2 + u + y + 0.9 * (z @ P @ z / 2 + a @ z + c))
        return total

    for z in np.random.default_rng(3).normal(size=(6, 2)):
        least = minimize(lambda u: expected(*z, u[0]), [0], tol=1e-12).fun  # noqa: B023
        assert z @ found["P"] @ z / 2 + found["a"].ravel() @ z + found["c"] == pytest.approx(least, abs=1e-7)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("control u; noise W ~ wiener(nu); dx = u*dt + dW; minimize integral(R*u^2/2)", "R*nu"),
        ("control u; noise W; dx = g*u*dt + nu*dW; maximize -integral(R*(u - x)^2 + x^4)", "2*R*nu**2/g**2"),
        (
            "control u; noise W ~ wiener(nu); dx = x*dt + (2 + sin(x))*(u*dt + g*dW); minimize integral(u^2)",
            "2*nu*g**2",
        ),
        ("control u[8]; noise W[8] ~ wiener(nu); dx = sum(u*dt + dW); minimize integral(R*u @ u)", "2*R*nu"),
    ],
)
def test_the_linear_equation_is_the_hjb_equation_of_the_logarithm(body, expected):
    d = derive(f"param nu = 0.3, R = 2, g = 1.5; time t in [0, 1]; state x = 0; {body}")
    assert d.temperature == sp.sympify(expected)
    t, x = d.symbols["t"], d.symbols["x"]
    guess, point = sp.sin(x + t) + x**2, {"t": 0.3, "x": 0.7, "λ": number(d, d.temperature)}
    psi = sp.exp(-guess / d.temperature)
    linear = number(d, -d.temperature / psi * d.insert(d.linear_bellman, ψ=psi), **point)
    assert linear == pytest.approx(number(d, d.insert(d.hjb_minimized, J=guess), **point))
    first = [next(iter(laws.values())).subs(sp.Symbol("i"), 1) for laws in (d.linear_feedback, d.feedback)]
    assert number(d, d.insert(first[0], ψ=psi), **point) == pytest.approx(
        number(d, d.insert(first[1], J=guess), **point)
    )


def test_the_log_state_problem():
    d = derive(
        "param Q = 10; time t in [0, 1]; state X = 1/2; control u; noise W; dX = X*(dt/2 + u*dt + dW); "
        "minimize final(Q/2*log(X)^2) + integral(u^2/2)"
    )
    Q, t, X = (d.symbols[name] for name in "QtX")
    exact = Q * sp.log(X) ** 2 / (2 * (1 + Q * (1 - t))) + sp.log(1 + Q * (1 - t)) / 2
    assert number(d, d.insert(d.hjb_minimized, J=exact), t=0.2, X=0.4) == pytest.approx(0, abs=1e-12)
    assert number(d, d.value_boundary[0].rhs, X=0.4) == pytest.approx(number(d, exact, t=1, X=0.4))


def test_the_ornstein_uhlenbeck_process():
    d = derive("param k = 1, x0 = 1; time t in [0, 1]; state x = x0; " + NOISY + "dx = -k*x*dt + dW")
    assert [number(d, e[0], t=1) for e in (d.mean, d.covariance)] == pytest.approx(
        [0.367879, 0.432332], abs=1e-6
    )
    assert number(d, d.insert(d.fokker_planck, ρ=d.density), t=0.4, x=0.2) == pytest.approx(0, abs=1e-12)
    for drift in (d.gaussian_drift, d.insert(d.backward_drift[d.symbols["x"]], ρ=d.density)):
        assert number(d, drift, t=1, x=2) == pytest.approx(2 * 1.313035 - 0.850918, abs=2e-6)


def test_the_integrated_wiener_process():
    d = derive("time t in [0, 1]; state x = 0, v = 1; noise W; x' = v; dv = dW")
    t = d.symbols["t"]
    assert (d.mean, d.covariance) == (sp.Matrix([t, 1]), sp.Matrix([[t**3 / 3, t**2 / 2], [t**2 / 2, t]]))


@pytest.mark.parametrize("n", [1, 5])
def test_noise_that_depends_on_the_state(n):
    d = derive(f"param s = 0.4; time t in [0, 1]; state x[{n}] = 1; noise W[{n}]; dx = x*dt + s*x*dW")
    s, t, x = (d.symbols[name] for name in "stx")
    xs, point = [x[k + 1] for k in range(n)], {"t": 0.6, "x": np.linspace(1.2, 2, n)}
    lognormal = sp.Mul(
        *(sp.exp(-((sp.log(y) - (1 - s**2 / 2) * t) ** 2) / (2 * s**2 * t)) / (y * sp.sqrt(t)) for y in xs)
    )
    assert number(d, d.insert(d.fokker_planck, ρ=lognormal), **point) == pytest.approx(0, abs=1e-12)
    assert number(
        d, d.insert(d.kolmogorov, ψ=xs[0] ** 2 * sp.exp((2 + s**2) * (1 - t))), **point
    ) == pytest.approx(0, abs=1e-12)
    # Backwards, log x is a Brownian bridge to 0.
    drift = d.insert(element(d.backward_drift, x, 1), ρ=lognormal)
    assert number(d, drift, **point) == pytest.approx(1.2 * (math.log(1.2) / 0.6 - 0.08))


def test_correlated_noise():
    d = derive(
        "time t in [0, 1]; state x = 0, y = 0; noise W[2] ~ wiener([[2, 1], [1, 3]]); dx = y*dW[1]; "
        "dy = dW[1] - x*dW[2]"
    )
    x, y = d.symbols["x"], d.symbols["y"]
    gain = sp.Matrix([[y, 0], [1, -x]])
    D, f = gain * sp.Matrix([[2, 1], [1, 3]]) * gain.T, sp.exp(x * y + x**2)
    pairs = list(itertools.product(enumerate((x, y)), repeat=2))
    forward = sum((D[i, j] * f).diff(a, b) for (i, a), (j, b) in pairs) / 2
    backward = sum(D[i, j] * f.diff(a, b) for (i, a), (j, b) in pairs) / 2
    for derived, expected in (
        (d.insert(d.fokker_planck.rhs, ρ=f), forward),
        (d.insert(d.kolmogorov.rhs, ψ=f), backward),
    ):
        assert number(d, derived, x=0.3, y=0.8) == pytest.approx(number(d, expected, x=0.3, y=0.8))


def test_the_cost_of_a_linear_process_with_no_control():
    d = derive("time t in [0, 1]; state x = 0; noise W; dx = (1 - x)*dt + dW; minimize integral(x^2)")
    assert number(d, d.insert(d.hjb, J=d.cost_to_go), t=0.3, x=0.7) == pytest.approx(0, abs=1e-12)
    assert number(d, d.cost_to_go, t=1, x=0.7) == pytest.approx(0, abs=1e-12)

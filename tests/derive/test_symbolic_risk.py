"""Risk-sensitive derivations, by value."""

import math

import numpy as np
import pytest
import sympy as sp
from scipy.integrate import solve_ivp

import ocdsl
from ocdsl.derive.symbolic.algebra import unrolled

SCALAR = (
    "param theta = 0.25, alpha = 2, R = 0.5, nu = 1.5; time t in [0, 1]; state x = 1; control u; "
    "noise W ~ wiener(nu); dx = u*dt + dW; "
)
COST = "integral(R*u^2/2) + final(alpha*x^2/2)"


def parse(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


def number(d, expr, **point):
    known = d.values | {d.symbols[name]: value for name, value in point.items()}
    return float(unrolled(sp.S(expr)).xreplace({s: sp.Float(v) for s, v in known.items()}))


def closed_form(d, theta):
    t, x = d.symbols["t"], d.symbols["x"]
    c = 1 - 0.75 * theta
    denominator = 0.5 + 2 * (1 - t) * c
    return x**2 / (2 * denominator) + 0.75 / (2 * c) * sp.log(2 * denominator)


@pytest.mark.parametrize("theta", [-1, 0.25, 1.5])
@pytest.mark.parametrize(
    "objective",
    [f"minimize risk_sensitive(theta, {COST})", f"maximize risk_sensitive(-2*theta, -({COST})/2)*2"],
)
def test_the_known_value_solves_each_form(objective, theta):
    d = parse(SCALAR + objective, theta=theta).derive()
    j, point = closed_form(d, theta), {"t": 0.3, "x": 0.7}
    assert number(d, d.insert(d.hjb_minimized, J=j), **point) == pytest.approx(0, abs=1e-12)
    assert number(d, d.cost_to_go, **point) == pytest.approx(number(d, j, **point))
    felt = number(d, d.risk_temperature, λ=number(d, d.temperature))
    assert 1 / felt == pytest.approx(1 / 0.75 - theta)
    psi, point = sp.exp(-j / felt), point | {"λ_θ": felt}
    assert number(d, d.insert(d.linear_bellman, ψ=psi), **point) == pytest.approx(0, abs=1e-12)
    (law,) = d.linear_feedback.values()
    control = -1.4 / (0.5 + 1.4 * (1 - 0.75 * theta))
    assert number(d, d.insert(law, ψ=psi), **point) == pytest.approx(control)
    assert ("maximised" in d.text()) == objective.startswith("max")
    assert d.latex()


def test_the_riccati_equations_with_an_offset_and_a_discount():
    problem = parse(
        "time t in [0, 1]; state x = 1; control u; noise W; dx = (x + u + 1)*dt + dW/2; "
        "minimize risk_sensitive(0.7, integral(exp(-t)*((x - 1)^2 + u^2)))"
    )
    d, solution = problem.derive(), problem.solve("riccati")
    known = dict(d.matrices)
    unknowns = sp.symbols("p0:3")
    known |= {sp.MatrixSymbol(name, 1, 1): sp.Matrix([p]) for name, p in zip("Pa", unknowns, strict=False)}
    rights = [e.rhs.xreplace(known).xreplace({d.symbols["c"]: unknowns[2]}).doit() for e in d.riccati[-3:]]
    rate = sp.lambdify([d.symbols["t"], unknowns], [-(e[0] if e.is_Matrix else e) for e in rights])
    p, a, c = solve_ivp(rate, (1, 0.4), np.zeros(3), rtol=1e-10, atol=1e-12).y[:, -1]
    assert 2 * p + 2 * a + c == pytest.approx(solution.value(0.4, 2), rel=1e-7)


def test_the_hjb_term_with_correlated_noise_and_a_discount():
    text = (
        "time t in [0, inf]; state x = 0, y = 0; control u; noise W[2] ~ wiener([[1, 0.5], [0.5, 2]]); "
        "dx = u*dt + y*dW[1]; dy = sin(x)*dt + dW[2]; minimize {}(integral(exp(-t/2)*(u^2 + x^4)))"
    )
    texts = text.replace("{}(", "risk_sensitive(0.3, "), text.format("")
    residuals = []
    for d in (parse(each).derive("hjb") for each in texts):
        residual = d.insert(d.hjb_minimized, J=d.symbols["x"] ** 2 * d.symbols["y"])
        residuals.append(number(d, residual, t=1, x=2, y=3))
    pulled = np.array([12 * 3, 4])  # the slopes times the gains
    variance = pulled @ [[1, 0.5], [0.5, 2]] @ pulled
    assert residuals[1] - residuals[0] == pytest.approx(0.3 * math.exp(-0.5) * variance / 2)


def test_steps_and_a_random_start_take_certainty_equivalents():
    d = parse(
        "time t in 0..3; state x ~ uniform(0, 1); control u; noise w ~ bernoulli(0.5); next(x) = x + u + w; "
        "minimize risk_sensitive(2, total(u^2 + x^2))"
    ).derive()
    for formula in (d.bellman.rhs.args[0], d.optimum):
        (logarithm,) = formula.atoms(sp.log)
        assert formula == logarithm / 2
    inside = d.bellman.rhs.args[0].atoms(sp.exp).pop().args[0]
    assert (
        sp.diff(inside.replace(lambda e: type(e).__name__ == "Applied", lambda e: 0), d.symbols["u"], 2) == 4
    )
    assert "riccati" in d.refused
    assert "cost_to_go" not in d.results


@pytest.mark.parametrize(
    ("text", "form", "words"),
    [
        (SCALAR + f"minimize risk_sensitive(4/3, {COST})", "linear-bellman", "linear as it stands"),
        (SCALAR + f"require x < 3; minimize risk_sensitive(2, {COST})", "linear-bellman", "infinite"),
        (SCALAR.replace("+ dW", "+ x*dW") + f"minimize risk_sensitive(1, {COST})", "riccati", "on the path"),
        (SCALAR.replace("1]", "inf]") + "minimize risk_sensitive(1, average(u^2))", "hjb", "average"),
        (SCALAR + f"minimize final(x) + risk_sensitive(1, {COST})", "hjb", "risk-sensitive"),
        (
            "time t in [0, 1]; state x ~ normal(0, 1); control u; x' = u; "
            "minimize risk_sensitive(1, integral(u^2))",
            "pmp",
            "random",
        ),
    ],
)
def test_refusals(text, form, words):
    with pytest.raises(ocdsl.ProblemError, match=words):
        parse(text).derive(form)

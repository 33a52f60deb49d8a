"""Constrained and singular arcs against textbook results."""

import pytest
import sympy as sp

import ocdsl

x, v, u, mu = sp.symbols("x v u μ_1")
MASS = "time t in [0, 1]; state x = 0, v = 1; x' = v; v' = u; "


def derive(text):
    return ocdsl.parse(text.replace("; ", "\n")).derive("pmp")


def test_goddards_singular_surface():
    d = derive(
        "param c = 0.5, g = 2; variable T; time t in [0, T]; state x = 0, v = 0, m = 1; control u in [0, 3]; "
        "x' = v; v' = (u - v^2*exp(-x))/m - g; m' = -u/c; maximize final(x)"
    )
    m, c, g = sp.symbols("m c g")
    surface = d.singular_surface[u][0]
    assert sp.simplify((surface.lhs - surface.rhs).subs(m, (1 + v / c) * v**2 * sp.exp(-x) / g)) == 0
    assert d.singular_control[u].free_symbols <= {x, v, m, c, g}


def test_a_fishery_harvests_its_growth_at_the_golden_rule():
    d = derive(
        "time t in [0, 30]; state x = 1; control u in [0, 9]; x' = x*(1 - x) - u; "
        "maximize integral(exp(-t/5)*u)"
    )
    assert d.singular_surface[u][0] == sp.Eq(x, sp.Rational(2, 5))
    assert float(d.singular_control[u].subs(x, 0.4)) == pytest.approx(0.24)


def test_fullers_arc_is_of_second_order():
    assert derive(MASS + "control u in [-1, 1]; minimize integral(x^2)").singular_order[u] == 2


def test_bryson_and_denham():
    d = derive(MASS + "control u; require x <= 1/9; minimize integral(u^2/2)")
    assert (d.constraint_order[mu], d.boundary_control[mu], d.arc_multipliers[mu]) == (2, {u: 0}, 0)
    assert [(e.lhs, e.rhs) for e in d.tangency[mu]] == [(x, sp.Rational(1, 9)), (v, 0)]


def test_van_der_pols_multiplier_keeps_the_control_stationary():
    d = derive(
        "time t in [0, 5]; state x = 1, v = 0; control u; x' = v; v' = (1 - x^2)*v - x + u; "
        "require v >= -0.4; minimize integral(u^2 + x^2 + v^2)"
    )
    control, p = x + 0.4 * (1 - x**2), d.symbols["p_v"]
    arc = {v: -0.4, p: -2 * control, mu: d.arc_multipliers[mu]}
    residual = d.costate_equations[p].subs(arc) - (-2 * control).diff(x) * -0.4
    assert float(residual.subs({x: 0.7, d.symbols["p_x"]: 0.3})) == pytest.approx(0, abs=1e-12)
    assert float((d.boundary_control[mu][u] - control).subs(x, 0.7)) == pytest.approx(0, abs=1e-12)

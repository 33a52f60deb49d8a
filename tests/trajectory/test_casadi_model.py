"""`to_casadi`, as a user of CasADi would take it up."""

import casadi as ca
import numpy as np
import pytest

import ocdsl


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def shot(model, p, steps=60):
    """The optimum by multiple shooting, with nothing but what the model gives."""
    opti = ca.Opti()
    x, u, v = (
        opti.variable(model.x.numel(), steps + 1),
        opti.variable(model.u.numel(), steps),
        opti.variable(model.v.numel()),
    )

    def hold(values, bounds):
        for k, (low, high) in enumerate(bounds.T):
            if np.isfinite([low, high]).any():
                opti.subject_to(values[k] == low if low == high else opti.bounded(low, values[k], high))

    first, last = ca.vertsplit(model.horizon(p, v))
    dt, total = (last - first) / steps, model.end_cost(x[:, 0], x[:, -1], p, v)
    for k in range(steps):
        middle = (
            first + (k + 0.5) * dt,
            x[:, k] if model.discrete else (x[:, k] + x[:, k + 1]) / 2,
            u[:, k],
            p,
            v,
        )
        moved = model.dynamics(*middle)
        opti.subject_to(x[:, k + 1] == (moved if model.discrete else x[:, k] + dt * moved))
        total += dt * model.running_cost(*middle)
        hold(model.path_constraints(*middle), model.path_bounds)
        hold(x[:, k + 1], model.x_bounds)
        hold(u[:, k], model.u_bounds)
    hold(v, model.v_bounds)
    hold(model.end_constraints(x[:, 0], x[:, -1], p, v), model.end_bounds)
    opti.set_initial(u, 0.5)
    opti.set_initial(v, 1)
    opti.minimize(total)
    opti.solver("ipopt", {"print_time": False, "expand": True}, {"print_level": 0, "sb": "yes"})
    return opti.solve().value(total)


@pytest.mark.parametrize(
    ("name", "steps", "optimum"),
    [
        ("spring", 120, -4),
        ("brachistochrone", 60, 0.8248),
        ("bryson_denham", 90, 4),
        ("two_ovens", 2, 38.019398),
    ],
)
def test_a_program_built_from_it_finds_the_optimum(problems, name, steps, optimum):
    model = ocdsl.load(problems / f"{name}.oc").to_casadi()
    assert shot(model, model.params, steps) == pytest.approx(optimum, rel=3e-3)


def test_params_stay_symbols_and_others_follow_them():
    problem = parsed(
        "param n = 2, c = b + a, a = 3, b = 2*a, cap = 4, xs = [0, 1], ys = [0, 2]; time t in [0, 1]; "
        "state z[n] = a; control u in [-cap, cap]; z' = -c*z + u + interp(t, xs, ys); "
        "require z[i]^2 <= u + 20 for i in 1..n; minimize integral(z @ z + u^2)"
    )
    model = problem.to_casadi()
    assert ([str(s) for s in ca.vertsplit(model.p)], str(model.x)) == (["a"], "[z[1], z[2]]")
    assert model.dynamics(0.5, [1, 2], 4, 1, []).full().ravel() == pytest.approx([2, -1])
    assert shot(model, [1.5], 200) == pytest.approx(
        problem.with_params(a=1.5).solve("direct").objective, rel=2e-3
    )


def test_the_noise_matrix_has_the_covariance():
    model = parsed(
        "param s = 2; time t in [0, 1]; state x[2] = 0, y = 1; noise W[2] ~ wiener([[2, 1], [1, 1]]); "
        "noise V ~ wiener(s); dx = dW; dy = 3*y*dV + dW[1]; minimize final(y)"
    ).to_casadi()
    matrix = model.noise(0, [0, 0, 2], [], model.params, []).full()
    assert matrix @ matrix.T == pytest.approx(np.array([[2, 1, 2], [1, 1, 1], [2, 1, 74]]))


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("stop when x > 1", "stop early"),
        ("require integral(x) <= 1", "integral"),
        ("require x < 0 or x > 1", "comparisons"),
    ],
)
def test_what_it_cannot_say_is_refused_at_its_line(rest, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason) as refusal:
        parsed(
            f"time t in [0, 1]; state x = 0; control u; x' = u; minimize integral(u^2); {rest}"
        ).to_casadi()
    assert refusal.value.diagnostics[0].span.line == 6

"""What each kind of statement puts into the Model."""

import dataclasses

import numpy as np
import pytest

import ocdsl
from ocdsl.model.conditions import relations
from ocdsl.model.functionals import discounted, lift, split
from ocdsl.model.graph import ZERO


def model_of(text, **params):
    return ocdsl.parse(text, **params).model


def at(model, **point):
    symbols = [model.time.symbol, *model.x, *model.u, *model.w, *(v.symbol for v in model.variables)]
    return model.at({s: point[s.name] for s in symbols if s.name in point})


def test_statements_come_in_any_order_and_params_follow():
    text = "minimize final(x)\nx' = b\nstate x in [0, f(b)] = c\nlet c = b/2\nlet f(y) = 10*y\n"
    problem = ocdsl.parse(text + "param b = (2*a), a = (1 +\n 2)*1\ntime t in [0, a]")
    assert problem.params == {"b": 6, "a": 3}
    assert problem.with_params(a=1).params == {"b": 2, "a": 1}
    assert problem.with_params(a="2^2", b="a + 1").params == {"b": 5, "a": 4}
    assert problem.params["a"] == 3
    (state,) = problem.model.states
    assert (problem.model.value(state.start), problem.model.value(state.set.upper)) == (3, 60)
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.model.states = ()


def test_an_sde_is_split_however_it_is_grouped():
    model = model_of("""
        time t in [0, 1]
        state x = 1, dtheta = 0, y = 0
        control u
        noise W[2] ~ wiener([[2, 1], [1, 2]])
        dx = x*(dt/2 + u*dt + dW[1]) - [3, t] @ dW
        dtheta' = x
        dy = 2*dx + dtheta*dt
        minimize final(x)
    """)
    values = at(model, t=5, x=2, dtheta=7, u=3, W=[10, 100])
    found = [[values(s.dynamics[0].rate), values(s.dynamics[0].diffusion)] for s in model.states]
    assert found == [[7, -510], [2, 0], [21, -1020]]
    assert model.noises[0].law.arguments[0].shape == (2, 2)


def test_elements_get_their_dynamics_in_pieces():
    model = model_of("""
        param n = 100
        time t in [0, 1]
        state T[n] = 0, p[3, 2] = 0
        control u
        T[1]' = u
        T'[i] = T[i - 1] - T[i + 1] for i in 2..n-1
        T[n]' = -T[n]
        p[i]' = [i, u] for i in 1..3 if i != 2
        p[2, 1..2]' = T[5..6]
    """)
    heat = np.arange(100.0) ** 2
    values = at(model, T=heat, u=9)
    np.testing.assert_array_equal(values(model.states[0].dynamics[0].rate), [9, *heat[:-2] - heat[2:], -9801])
    np.testing.assert_array_equal(values(model.states[1].dynamics[0].rate), [[1, 9], [16, 25], [3, 9]])


def test_next_stands_for_the_step():
    model = model_of("""
        enum Move = {stay, go}
        param dt = 0.5, gain = [0, 2]
        time t in 0..4
        state x = 0, v = 0
        control m in Move
        next(x) = x + dt*next(v)
        next(v) = v + gain[m]
        maximize total(next(x^2) - (m == go))
    """)
    values = at(model, x=1, v=2, m=2)
    assert values(model.states[0].dynamics[0].rate) == 3
    assert values(split(model.objective.value).running) == 8
    assert model.controls[0].set.labels == ("stay", "go")


def test_phases_with_their_own_dynamics_lets_constraints_and_jumps():
    model = model_of("""
        variable t1 in [0, tf], tf in [1, 9]
        time t in [0, tf]
        state m = 10, h = 0
        control u
        phase boost until t1, coast until 8, fall
        let limit = 5 during boost
        let limit = 0 during coast, fall
        m' = -u during boost
        m' = 0 during coast, fall
        h' = limit
        jump m = m - 5 after boost
        require u <= limit
        maximize final(h)
    """)
    values = at(model, u=2, m=7)
    assert [[values(d.rate) for d in s.dynamics] for s in model.states] == [[-2, 0, 0], [5, 0, 0]]
    assert [(c.once, c.phases) for c in model.constraints] == [
        (True, None),
        *((False, (k,)) for k in range(3)),
    ]
    assert values(model.phases[0].jumps[model.x[0]]) == 2
    np.testing.assert_array_equal(at(model, t=[1, 3, 4], t1=3)(model.lets["limit"]), [5, 5, 0])


def test_plain_bounds_intersect_and_plain_starts_are_starts():
    model = model_of("""
        time t in [0, 1]
        state x[3] in [0, 5]
        control u
        x' = u
        require x <= 7, x[2] <= 4, -1 <= u <= 2, x[1] + u >= 0
        require x[i] >= i/10 for i in 2..3
        require initial(x) == [1, 2, 3]
    """)
    (x,), (u,) = model.states, model.controls
    np.testing.assert_array_equal(
        [model.value(x.set.lower), model.value(x.set.upper)], [[0, 0.2, 0.3], [5, 4, 5]]
    )
    assert (model.value(u.set.lower), model.value(u.set.upper)) == (-1, 2)
    np.testing.assert_array_equal(model.value(x.start), [1, 2, 3])
    assert len(model.constraints) == 1


def test_a_family_of_constraints_is_one_relation_with_a_mask():
    model = model_of("""
        time t in [0, 1]
        state x[3] = [0, 2, 4]
        x' = 0
        require abs(x[i] - x[j]) >= 1 for i in 1..3, j in 1..3 if i < j
        require final(x[i]) == i for i in 2..3
        require x[1] <= final(x[1])
    """)
    assert [c.once for c in model.constraints] == [False, True, False]
    (apart,) = relations(model.constraints[0].condition)
    values = at(model, x=[0, 3, 10])
    np.testing.assert_array_equal(values(apart.residual)[values(apart.mask) == 1], [-2, -9, -6])
    (residual,), (final,) = lift([relations(model.constraints[1].condition)[0].residual])
    np.testing.assert_array_equal(model.at({final.symbol: values(final.body)})(residual), [1, 7])


def test_sets_and_laws():
    model = model_of("""
        param z = [[0, 1], [2, 3], [4, 5]], sd = [1, 2, 3], beta = 2, P = [[0.5, 0.5], [0.1, 0.9]]
        time t in 1..inf
        state s in 1..2 = 1, a in [-pi, pi] periodic ~ uniform(-1, 1)
        control goal[2] in {z}, level in {1, 5}
        unknown p[2] ~ beta(beta, 1)
        noise w[i] ~ normal(0, sd[i]) for i in 1..3
        noise jump ~ choice(1..2, P[s])
        next(s) = jump
        next(a) = a + sum(w) + level*goal @ p
        guess goal[2] = t
        domain a in [-1, 1]
        minimize average(cos(a))
    """)
    goal, level = model.controls
    assert (goal.set.members.shape, level.set.members.shape) == ((3, 2), (2,))
    np.testing.assert_array_equal(model.value(model.noises[0].law.arguments[1]), [1, 2, 3])
    np.testing.assert_array_equal(at(model, s=2)(model.noises[1].law.arguments[1]), [0.1, 0.9])
    np.testing.assert_array_equal(at(model, t=4)(model.guesses[goal.symbol]), [np.nan, 4])
    assert model.states[1].boundary == "periodic" and model.endless


OBJECTIVE = "param rho = 0.1\ntime t in [0, 2]\nstate x[2] = 0\ncontrol u\nx' = u\nminimize "


def test_an_objective_is_split_however_it_is_grouped():
    model = model_of(
        OBJECTIVE + "(integral(u^2) - 3*(final(x) @ final(x) - 1))/2 + sum(integral(x))"
        " + sum(at(k/2, x[k]) for k in 1..2) + initial(u)"
    )
    cost, values = split(model.objective.value), at(model, x=[1, 2], u=4)
    assert [values(e) for e in (cost.running, cost.terminal, cost.constant, cost.initial)] == [
        11,
        -7.5,
        1.5,
        4,
    ]
    assert {float(values(t)): values(e) for t, e in cost.waypoints.items()} == {0.5: 1, 1: 2}
    assert cost.rest is ZERO and len(model.objective.terms) == 4
    for end, expected in {"norm(final(x))": 5**0.5, "max(final(x))": 2, "final(x) in {[1, 2]}": 1}.items():
        assert values(split(model_of(OBJECTIVE + end).objective.value).terminal) == pytest.approx(expected)
    for nonlinear in ("integral(u)^2", "final(u)*integral(u)", "variance(final(u))", "integral(u*final(u))"):
        assert split(model_of(OBJECTIVE + nonlinear).objective.value).rest is not ZERO


@pytest.mark.parametrize(
    ("running", "rate"),
    [
        ("exp(-rho*t)*(u^2 + x @ x)", 0.1),
        ("u^2*exp(-t/10)/2 + sum(exp(1 - rho*t)*x^2)", 0.1),
        ("u^2/(1 + rho)^t", np.log(1.1)),
        ("exp(-rho*t)*u^2 + x @ x", None),
        ("exp(-rho*t^2)*u^2", None),
    ],
)
def test_a_discount_is_recognised(running, rate):
    model = model_of(OBJECTIVE + f"integral({running})")
    cost, values = split(model.objective.value).running, at(model, t=3, x=[1, 2], u=4)
    found = discounted(model, cost)
    assert (found is None) == (rate is None)
    if found:
        assert values(found[0]) == pytest.approx(rate)
        assert model.time.symbol not in found[1].symbols
        assert values(found[1]) * np.exp(-3 * rate) == pytest.approx(values(cost))

"""Environments: Gymnasium's own checker, and returns against solved objectives and closed forms."""

import copy
import functools
import math

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

import ocdsl

pytestmark = pytest.mark.filterwarnings("ignore:.*(Box|infinity)")


def made(text, **settings):
    env = ocdsl.parse(text.replace("; ", "\n")).to_gymnasium(**settings)
    check_env(env)
    return env


def episode(env, act):
    """The return, and the last step's answer."""
    observation, earned, factor = env.reset()[0], 0, 1
    while True:
        observation, reward, terminated, truncated, _ = last = env.step(act(observation))
        earned, factor = earned + factor * reward, factor * env.gamma
        if terminated or truncated:
            assert observation in env.observation_space
            return earned, last


def assert_mean(env, act, exact, runs, bias=0):
    env.reset(seed=1)
    returns = [episode(env, act)[0] for _ in range(runs)]
    assert abs(np.mean(returns) - exact) <= 4 * np.std(returns) / runs**0.5 + bias < 0.15 * abs(exact)


def following(env, solution):
    action = functools.cache(lambda t, x: env.action(solution.policy(t, x)))
    return lambda _: action(env.t, tuple(env.state))


def test_inventory(problems):
    problem = ocdsl.load(problems / "inventory.oc")
    env = problem.to_gymnasium()
    check_env(env)
    assert (env.observation_space, env.action_space) == (spaces.MultiDiscrete([3, 4]), spaces.Discrete(3))
    assert_mean(env, following(env, problem.solve()), -3.7, 3000)
    env.reset(seed=0)
    observation, *_, info = env.step(2)
    assert observation[0] > 0
    assert info["action_mask"].tolist() == [observation[0] + order <= 2 for order in range(3)]
    twin = copy.deepcopy(env)
    assert twin.step(0)[1] == copy.deepcopy(env).step(0)[1]
    with pytest.raises(ocdsl.ProblemError, match="not in Discrete"):
        env.step(3)
    _, reward, terminated, _, info = env.step(2)
    assert (reward, terminated, info["broken"]) == (-1e6, True, True)
    with pytest.raises(ResetNeeded):
        env.step(0)


def test_a_stop_ends_the_step_that_arrives_and_the_discount_is_gamma():
    env = made(
        "time t in 3..inf; state x in {0.1, 0.2, 0.3} = 0.1; control u in {-0.1, 0, 0.1}; next(x) = x + u; "
        "stop when x == 0.3; maximize 7 + initial(x) + total(0.5^t*8) + final(0.5^t*80)"
    )
    assert (env.observation_space, env.gamma, env.max_steps) == (spaces.Discrete(3), 0.5, 20)
    assert env.reset()[1]["action_mask"].tolist() == [0, 1, 1]
    assert env.step(2)[:4] == (1, pytest.approx(8.1), False, False)
    assert env.step(2)[:4] == (2, pytest.approx(1 + 5), True, False)
    assert episode(env, lambda _: 1)[1][1:4] == (pytest.approx(1), False, True)
    assert episode(env, lambda _: 0)[1][:3] == (0, -1e6, True)


def test_a_mask_looks_at_every_outcome_and_a_large_bound_is_exact():
    text = (
        "time t in 0..inf; state x in 0..30000 = 19998; control u[2] in 0..1; noise w ~ bernoulli(0.5); "
        "require x <= 20000; next(x) = x + u[1] + u[2] + w; minimize average(x)"
    )
    env = made(text)
    assert env.reset()[1]["action_mask"].tolist() == [[1, 1], [1, 0]]
    assert env.step([0, 0])[1] == -19998
    flat = ocdsl.parse(text.replace("; ", "\n")).to_gymnasium(flat=True, compiled=False)
    assert flat.reset()[1]["action_mask"].tolist() == [1, 1, 1, 0]


def test_an_unknown_is_hidden_and_what_it_drives_is_seen():
    env = made(
        "time t in 0..2; unknown p[2] ~ beta(1, 1); control arm in 1..2; noise win ~ bernoulli(p[arm]); "
        "maximize total(win)"
    )
    assert env.observation_space == spaces.MultiDiscrete([2, 3])
    assert_mean(env, lambda seen: int(seen[1] == 1 and not seen[0]), 13 / 12, 6000)


def test_a_deterministic_path_with_a_waypoint_and_a_target():
    env = made(
        "time t in [1, 2]; state x = 0; control u in [-1, 1], gear in 1..2; x' = gear*u - x; "
        "require final(x) == 1; minimize integral(x) + at(1.33, x)",
        dt=0.3,
    )
    earned, (observation, _, terminated, _, info) = episode(env, lambda _: {"u": [5.0], "gear": 0})
    assert (observation.tolist(), terminated) == (pytest.approx([1 - 1 / math.e, 2]), True)
    assert info["miss"] == pytest.approx(1 / math.e)
    assert earned == pytest.approx(-1 / math.e - 1 + math.exp(-0.33) - 100 / math.e**2, rel=1e-6)


def test_a_discounted_regulator_under_noise():
    gain = 2**0.5 - 1
    env = made(
        "time t in [0, inf]; state x = 1; control u; noise W; dx = u*dt + dW; "
        "minimize integral(exp(-2*t)*(x^2 + u^2))",
        max_steps=300,
    )
    assert (env.observation_space.shape, env.gamma) == ((1,), math.exp(-2 * env.dt))
    assert_mean(env, lambda x: -gain * x, -1.5 * gain, 400, bias=0.005)


def test_a_brownian_exit_is_seen_between_the_steps():
    env = made(
        "time t in [0, inf]; state x = 0; noise W; dx = dW; stop when abs(x) >= 1; minimize integral(1)",
        dt=0.2,
    )
    assert_mean(env, lambda _: 0, -1, 4000, bias=0.01)


@pytest.mark.parametrize(
    ("rest", "settings", "message"),
    [
        ("minimize variance(final(x))", {}, "(?s):6:.*has a variance"),
        ("", {}, "there is no objective"),
        ("minimize final(x)", {"dt": 0.1}, "for continuous time"),
        ("minimize final(x)", {"max_steps": 0.5}, "'max_steps' cannot be 0.5"),
        ("minimize final(x)", {"flat": True}, "(?s):2:.*'x' has no finite set"),
        ("minimize final(x)", {"compiled": False}, "(?s):4:.*no probabilities"),
    ],
)
def test_refusals(rest, settings, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        made(
            "time t in 0..3; state x = 0.9; control u; noise w ~ choice([0, 1], [x, x]); "
            f"next(x) = u + w; {rest}",
            **settings,
        )

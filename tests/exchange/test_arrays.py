"""Arrays out and in, against published values, QuantEcon's, and Gymnasium's own tables."""

import json

import gymnasium
import numpy as np
import pytest
from scipy import sparse
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app

METHODS = ["value_iteration", "policy_iteration"]
# Puterman's two states, with three pairs.
PAIRS = [5, 10, -1], [[0.5, 0.5], [0, 1], [0, 1]], 0.95, [0, 0, 1], [0, 1, 0]
R, Q = [[5, 10], [-1, 2]], np.array([[[0.5, 0.5], [0, 1]], [[0.8, 0.2], [0.1, 0.9]]])


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def swept(R, Q, beta, s_indices, values, sweeps):
    for _ in range(sweeps):
        values = np.maximum.reduceat(R + beta * (Q @ values), np.flatnonzero(np.diff(s_indices, prepend=-1)))
    return values


def values_of(solution, count):
    return solution.value(0, np.arange(count))


@pytest.mark.parametrize("method", METHODS)
def test_both_layouts(method):
    dense = ocdsl.from_arrays(R, Q, 0.99).solve(method, tol=1e-10)
    assert values_of(dense, 2) == pytest.approx([392.299107, 386.160714], abs=1e-6)
    rewards, chances, beta, states, actions = map(np.array, PAIRS)
    order = [2, 1, 0]
    for problem in (
        ocdsl.from_arrays(
            rewards[order], sparse.coo_matrix(chances[order]), beta, states[order], actions[order]
        ),
        ocdsl.from_arrays([[5, 10], [-1, -np.inf]], [[[0.5, 0.5], [0, 1]], [[0, 1], [7, np.nan]]], 0.95),
    ):
        solution = problem.solve(method, tol=1e-10)
        assert values_of(solution, 2) == pytest.approx([-60 / 7, -20])
        assert solution.table["a"].tolist() == [0, 0]


def test_the_other_criteria():
    assert ocdsl.from_arrays(R, Q, 1, average=True).solve().objective == pytest.approx(71 / 18 - 1 / 18)
    assert ocdsl.from_arrays(R, Q, 0, start=[0.25, 0.75]).solve().objective == pytest.approx(4)
    ended = ocdsl.from_arrays(R, Q, 0.5, horizon=1, terminal=[0, 40], minimize=True, start=1)
    assert ended.solve().objective == pytest.approx(3)


def test_quantecons_growth_model():
    """The values are from DiscreteDP 0.11.4, by policy iteration."""
    rewards, chances = np.full((16, 6), -np.inf), np.zeros((16, 6, 16))
    for stored in range(6):
        rewards[stored:, stored] = np.arange(16 - stored) ** 0.5
        chances[:, stored, stored : stored + 11] = 1 / 11
    solution = ocdsl.from_arrays(rewards, chances, 0.9).solve(tol=1e-10)
    assert values_of(solution, 16)[[0, 7, 15]] == pytest.approx(
        [19.01740222, 21.76928181, 23.27761762], abs=1e-7
    )
    assert solution.table["a"].tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5, 5]


@pytest.mark.parametrize(
    ("name", "beta", "known"), [("CliffWalking", 1, -13), ("Taxi", 1, 7.93), ("Taxi", 0.9, None)]
)
def test_gymnasiums_tables(name, beta, known):
    env = gymnasium.make(max(key for key in gymnasium.registry if key.startswith(f"{name}-v"))).unwrapped
    n, m = len(env.P), len(env.P[0])
    rewards, chances = np.zeros((n + 1) * m), sparse.lil_array(((n + 1) * m, n + 1))
    chances[n * m :, n] = 1
    for s, a in np.ndindex(n, m):
        for chance, later, reward, ended in env.P[s][a]:
            rewards[s * m + a] += chance * reward
            chances[s * m + a, n if ended else later] += chance
    states, actions = np.divmod(np.arange(len(rewards)), m)
    start = np.append(env.initial_state_distrib, 0)
    solution = ocdsl.from_arrays(rewards, chances, beta, states, actions, start=start).solve(tol=1e-10)
    exact = swept(rewards, chances.tocsr(), beta, states, np.zeros(n + 1), 100)
    assert values_of(solution, n + 1) == pytest.approx(exact, abs=1e-7)
    assert solution.objective == pytest.approx(known or start @ exact)
    state = env.reset(seed=1)[0]
    earned, promised, ended, factor = 0, solution.value(0, state), False, 1
    while not ended:
        state, reward, ended, _, _ = env.step(int(solution.policy(0, state).item()))
        earned, factor = earned + factor * reward, factor * beta
    assert earned == pytest.approx(promised)


def test_the_cliff_as_a_file_has_gymnasiums_table():
    arrays = parsed(
        "enum Move = {up, right, down, left}; param dr = [-1, 0, 1, 0], dc = [0, 1, 0, -1]; "
        "time t in 0..inf; state r in 0..3 = 3, c in 0..11 = 0; control move in Move; "
        "let p = clip(r + dr[move], 0, 3), q = clip(c + dc[move], 0, 11), fall = p == 3 and 0 < q < 11; "
        "next(r) = p; next(c) = 0 if fall else q; stop when r == 3 and c == 11; minimize total(1 + 99*fall)"
    ).to_arrays()
    table = gymnasium.envs.toy_text.CliffWalkingEnv().P
    pairs = list(zip(arrays.s_indices, arrays.a_indices, arrays.Q.indices, arrays.R, strict=True))
    assert all(table[s][a][0][1:3] == (later, reward) for s, a, later, reward in pairs[:-2])
    assert pairs[-2:] == [(47, 0, 48, 0), (48, 0, 48, 0)]
    assert (arrays.absorbing, arrays.sign, arrays.states["c"][13], arrays.actions["move"][2]) == (
        48,
        -1,
        1,
        "down",
    )


@pytest.mark.parametrize(
    "rest",
    [
        "time t in 2..inf; maximize total(0.8^t*(x - u^2)) + 3 + initial(x)",
        "time t in 0..inf; stop when u == 0; minimize total(1) + final(x^2)",
        "time t in 0..inf; require u >= 0 or x == 4; require x + u != 3; maximize total(0.8^t*x)",
        "time t in 1..6; stop when x == 0; minimize total(0.9^t*(x + u^2)) + final(0.9^t*x)",
        "time t in 0..5; require final(x) >= 2; minimize total(t*u^2 + x) + at(2, x^2)",
    ],
)
def test_arrays_give_the_files_objective(rest, tmp_path):
    problem = parsed(
        "state x in 0..4 ~ choice([1, 2], [0.3, 0.7]); control u in -2..2; noise w ~ bernoulli(0.2 + x/10); "
        f"next(x) = min(x + u + w, 4); {rest}"
    )
    arrays, exact = problem.to_arrays(), problem.solve().objective
    ends = np.zeros(arrays.Q.shape[1]) if arrays.horizon is None else arrays.terminal
    values = swept(*arrays.arguments[:4], ends, arrays.horizon or 200)
    assert arrays.sign * (arrays.start @ values) + arrays.offset == pytest.approx(exact)
    arrays.save(tmp_path / "saved.npz")
    assert (sparse.load_npz(tmp_path / "saved.npz") != arrays.Q).nnz == 0
    assert ocdsl.load(tmp_path / "saved.npz").solve().objective == pytest.approx(exact)


def test_the_command_line(problems, tmp_path):
    def run(*words):
        return CliRunner().invoke(app, [str(word) for word in words])

    assert run("arrays", problems / "dyna_maze.oc", "-o", tmp_path / "maze.npz").exit_code == 0
    solved = run("solve", tmp_path / "maze.npz", "--set", "beta=0.9", "--json")
    assert json.loads(solved.stdout)["objective"] == pytest.approx(0.9**13)
    refused = run("arrays", problems / "spring.oc", "-o", tmp_path / "spring.npz")
    assert (refused.exit_code, "time is continuous" in refused.stderr) == (2, True)
    np.savez(tmp_path / "mine.npz", R=R, Q=Q)
    assert "has no array 'beta'" in run("solve", tmp_path / "mine.npz").stderr


def test_many_states_whose_actions_are_states():
    """Neither states × states nor states × actions would fit in memory."""
    n = 10**5
    states, steps = np.divmod(np.arange(2 * n), 2)
    later = (states + steps) % n
    moves = sparse.csr_array((np.ones(2 * n), later, np.arange(2 * n + 1)), (2 * n, n))
    problem = ocdsl.from_arrays(steps, moves, 0.5, states, later, start=7, horizon=2)
    solution = problem.solve()
    assert (solution.objective, problem.params["action"][7, int(solution.control["rank"])]) == (1.5, 8)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (1, [[0.5, 0.5], [0.9, 0.9], [0, 1]], "state 0, action 1: the probabilities add up to 1.8"),
        (1, [[0.5, 0.5], [0, 1], [1.5, -0.5]], "state 1, action 0: the probability of state 1 is -0.5"),
        (1, [[0.5, 0.5], [0, 1], [1]], "Q must hold real numbers"),
        (1, np.zeros((2, 2)), r"R has the shape \(3,\) and Q \(2, 2\)"),
        (0, [5, np.nan, 1], "state 0, action 1: R is nan"),
        (0, [5, 1, -np.inf], "state 1 has no allowed action"),
        (2, 1.5, "beta cannot be 1.5"),
        (3, [0, 0, 2], r"s_indices\[2\] is 2"),
        (4, [1, 1, 0], "state 0, action 1: this pair is listed twice"),
        (4, None, "a_indices must have one entry for each"),
    ],
)
def test_bad_arrays(place, value, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        ocdsl.from_arrays(*PAIRS[:place], value, *PAIRS[place + 1 :])


@pytest.mark.parametrize("error", [1e-12, -1e-12])
def test_rounding_in_the_probabilities_is_accepted(error):
    assert ocdsl.from_arrays(R, Q * (1 + error), 0.99).solve().objective == pytest.approx(392.299107)
    coin = "time t in 0..1; state x in 0..1 = 0; control u in 0..1"
    coin += f"; noise w ~ choice([0, 1], [x, 1 - x + {error}])"
    assert parsed(coin + "; next(x) = w; maximize final(x)").solve().objective == pytest.approx(1)

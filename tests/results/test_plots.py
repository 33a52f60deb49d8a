"""What the plots of saved solutions draw, held against closed forms."""

import numpy as np
import pytest
from matplotlib import pyplot

import ocdsl

pyplot.switch_backend("agg")


@pytest.fixture
def panels(tmp_path):
    """By their labels. The figure is never rendered, which is the slow part."""

    def of(solution):
        solution.save(tmp_path / "run.npz")
        figure = ocdsl.load_solution(tmp_path / "run.npz").plot()
        return {axes.get_ylabel().replace("\n", " "): axes for axes in figure.axes}, figure.axes

    yield of
    pyplot.close("all")


def parse(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def marked(axes, label):
    return [artist for artist in axes.get_children() if artist.get_label() == label]


def test_a_bang_bang_path_has_its_bounds_its_switch_and_its_costates(problems, panels):
    drawn, _ = panels(ocdsl.load(problems / "spring.oc").solve())
    assert [line.get_ydata()[0] for line in marked(drawn["u"], "bound")] == [-1, 1]
    assert [line.get_xdata()[0] for line in marked(drawn["u"], "switch")] == pytest.approx([np.pi])
    t, costate = drawn["costate of v"].lines[0].get_data()
    assert costate == pytest.approx(np.sin(t), abs=1e-4)


def test_a_constraint_on_one_state_is_shaded(panels):
    text = "time t in [0, 3]; state x = 0, v = 0; control u; x' = v; v' = u; require v^2 <= 0.25"
    _, axes = panels(parse(text + "; minimize integral(u^2) + 50*final((x - 2)^2)").solve())
    (shade,) = marked(axes[1], "barred")
    edges = [abs(path.vertices[:, 1]).min() for path in shade.get_paths()]
    assert edges == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_gain_of_a_regulator(panels):
    text = "time s in [1, 3]; state _y = 1; control f; _y' = f; maximize -integral(f^2 + _y^2)"
    drawn, _ = panels(parse(text).solve("riccati"))
    t, gain = drawn["gain ∂f/∂_y"].lines[0].get_data()
    assert gain == pytest.approx(-np.tanh(3 - t), abs=1e-6)


def test_unguided_paths_have_the_weights_of_their_costs(problems, panels):
    text = "time t in [0, 1]; state x = 0; control u; noise W ~ wiener(1); dx = u*dt + dW"
    problem = parse(text + "; minimize integral(u^2/2) + final((x - 1)^2/2)")
    drawn, _ = panels(problem.solve("path_integral", guide="none", samples=2000, steps=16, seed=1))
    (fan,) = marked(drawn["x"], "sampled paths")
    weights = np.exp(-((np.array(fan.get_segments())[:, -1, 1] - 1) ** 2) / 2)
    assert fan.get_array().data == pytest.approx(weights / weights.max())


def test_a_maze_has_its_walls_and_arrows_that_lead_to_the_goal(problems, panels):
    problem = ocdsl.load(problems / "dyna_maze.oc")
    _, axes = panels(problem.solve())
    (value,) = (each for each in axes if marked(each, "mean step"))
    assert np.array_equal(value.collections[0].get_array().mask, problem.params["wall"] == 1)
    (arrows,) = marked(value, "mean step")
    steps = dict(zip(map(tuple, arrows.XY), np.sign(np.column_stack([arrows.U, arrows.V])), strict=True))
    cell = (1, 3)  # a column and a row
    for _ in range(14):
        cell = tuple(cell + steps[cell])
    assert cell == (9, 1)


def test_the_law_of_kl_control_in_one_step(panels):
    text = "param V = [0, 1, 3]; time t in 0..1; state x in 1..3 = 1; noise w ~ choice([1, 2, 3], ones(3)/3)"
    drawn, _ = panels(parse(text + "; next(x) = w; minimize total(kl(w) + V[next(x)])").solve())
    weights = np.exp([0, -1, -3])
    assert drawn["w"].collections[0].get_array()[:, 0].data == pytest.approx(weights / weights.sum())


def test_the_value_and_the_policy_on_a_grid(panels):
    text = "time t in [0, 1]; state x = 1; control u; noise W ~ wiener(0.5); dx = u*dt + dW"
    problem = parse(text + "; domain x in [-3, 3]; minimize integral(u^2/2) + final(x^2/2)")
    _, axes = panels(problem.solve("linear_bellman"))
    value, policy = (each.collections[0] for each in axes if marked(each, "path"))
    corners = value.get_coordinates()
    t, x = np.moveaxis((corners[1:, 1:] + corners[:-1, :-1]).data / 2, -1, 0)
    inner = abs(x) < 1.5
    assert value.get_array().data[inner] == pytest.approx(
        (x**2 / (4 - 2 * t) + np.log(2 - t) / 4)[inner], abs=0.01
    )
    assert policy.get_array().data[inner] == pytest.approx((-x / (2 - t))[inner], abs=0.02)


def test_each_belief_of_a_bandit_is_a_point(problems, panels):
    drawn, _ = panels(ocdsl.load(problems / "bandit.oc").solve())
    assert drawn["value of each state"].lines[0].get_ydata().max() == pytest.approx(41 / 18)


def test_a_weight_traces_the_efficient_frontier(problems):
    problem = ocdsl.load(problems / "portfolio.oc")
    axes = problem.sweep({"mu": [1, 3, 10]}).plot().axes[-1]
    variance, loss = marked(axes, "frontier")[0].get_data()
    r, b, sigma, T = (problem.params[name] for name in ("r", "b", "sigma", "T"))
    excess = -loss - 2 * np.exp(r * T)  # Zhou and Li (2000)
    assert variance == pytest.approx(excess**2 / np.expm1(((b - r) / sigma) ** 2 * T), rel=1e-5)
    assert axes.get_xlabel() == "variance(final(x))"
    pyplot.close("all")

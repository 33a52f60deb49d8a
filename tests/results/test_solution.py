import numpy as np
import pytest

import ocdsl
from ocdsl.results.text import measured

REWARD = """
    time t in [0, 1]
    state x = 1, file = 0
    control u
    let twice = 2*x, square = x^2
    x' = u
    file' = x
    maximize -integral(u^2/2) - final(x^2)
"""


@pytest.mark.parametrize("method", ["riccati", "direct"])
def test_a_reward_keeps_its_sign(method):
    solution = ocdsl.parse(REWARD).solve(method)
    assert solution.objective == pytest.approx(-1 / 3) == sum(solution.terms.values())
    np.testing.assert_allclose(solution["square"], (1 - 2 * solution.t / 3) ** 2, atol=1e-6)


def test_policy_and_value_take_points_and_batches():
    solution = ocdsl.parse(REWARD).solve("riccati")
    assert solution.value(0, [1, 0]) == pytest.approx(-1 / 3)
    assert solution.policy(0, [1, 0]).shape == (1,)
    np.testing.assert_allclose(solution.policy([0, 0.5], [[1, 0], [3, 0]]), [[-2 / 3], [-3]], rtol=1e-6)
    with pytest.raises(ocdsl.ProblemError, match=r"2 entries \(x, file\)"):
        solution.policy(0, [1, 2, 3])


def test_under_noise_the_mean_of_a_let_is_not_the_let_of_the_mean():
    solution = ocdsl.parse(REWARD.replace("x' = u", "noise W\ndx = u*dt + dW")).solve("riccati")
    np.testing.assert_allclose(solution["twice"], 2 * solution["x"])
    with pytest.raises(KeyError, match="square"):
        solution["square"]


def test_a_figure_has_the_digits_that_its_error_supports():
    assert measured(1.41733537, 0.0123) == "1.417 ± 0.012"
    assert measured(18550.87186, 230) == "18550 ± 2.3e+02"
    assert measured([-1e-9, 2], 1e-3) == "[0, 2] ± 0.001"
    assert measured(4, 0) == "4"

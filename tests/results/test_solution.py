import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import ocdsl
from ocdsl.results.solution import StateFunction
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


def assert_same(a, b):
    a = getattr(a, "function", a)  # a deferred policy is saved as what it works out
    if isinstance(a, ocdsl.Solution | StateFunction):
        assert type(a) is type(b)
        for field in dataclasses.fields(a):
            assert_same(getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, Mapping):
        assert list(a) == list(b)
        for key in a:
            assert_same(a[key], b[key])
    else:
        np.testing.assert_equal(a, b)


@pytest.mark.parametrize("method", ["riccati", "direct"])
def test_a_reward_keeps_its_sign_and_a_saved_solution_opens_whole(method, tmp_path):
    solution = ocdsl.parse(REWARD).solve(method)
    assert solution.objective == pytest.approx(-1 / 3) == sum(solution.terms.values())
    np.testing.assert_allclose(solution["square"], (1 - 2 * solution.t / 3) ** 2, atol=1e-6)
    solution.save(tmp_path / "run.npz")
    assert_same(solution, ocdsl.load_solution(tmp_path / "run.npz"))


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


def test_format_1_still_opens():
    solution = ocdsl.load_solution(Path(__file__).parent / "format_1.npz")
    assert solution.objective == pytest.approx(-1 / 3) == solution.value(0, [1, 0])
    assert solution.policy(0.5, [3, 0]) == pytest.approx(-3)
    np.testing.assert_allclose(solution["twice"], 2 - 4 * solution.t / 3, atol=1e-6)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    solution = ocdsl.parse(REWARD).solve("riccati")
    solution.save(tmp_path / "run.npz")

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(ocdsl.ProblemError, match="No space"):
        solution.save(tmp_path / "run.npz")
    assert ocdsl.load_solution(tmp_path / "run.npz").objective == solution.objective
    assert len(list(tmp_path.iterdir())) == 1


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text.npz").write_text("no archive")
    np.savez(tmp_path / "other.npz", a=1)
    np.save(tmp_path / "array.npy", [1])
    np.savez(tmp_path / "later.npz", format_version=99)
    for name, message in {
        "text.npz": "damaged",
        "other.npz": "damaged",
        "array.npy": "damaged",
        "later.npz": "later",
    }.items():
        with pytest.raises(ocdsl.ProblemError, match=message):
            ocdsl.load_solution(tmp_path / name)


def test_a_figure_has_the_digits_that_its_error_supports():
    assert measured(1.41733537, 0.0123) == "1.417 ± 0.012"
    assert measured(18550.87186, 230) == "18550 ± 2.3e+02"
    assert measured([-1e-9, 2], 1e-3) == "[0, 2] ± 0.001"
    assert measured(4, 0) == "4"

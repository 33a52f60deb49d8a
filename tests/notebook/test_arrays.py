"""Params from Python: whatever holds the numbers, and wherever they are given."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse

import ocdsl

TEXT = """
param A = [[0, 0], [0, 0]], start = [1, 0], twice = 2*A
time t in [0, inf]
state x[2] = start
control u[2]
x' = A @ x + u
minimize integral(x @ x + u @ u)
"""
A = np.array([[0.0, 1.0], [2.0, 3.0]])
OPTIMUM = scipy.linalg.solve_continuous_are(A, *[np.eye(2)] * 3)[0, 0]
HOLDERS = {
    **{kind: A.astype(kind) for kind in ("uint8", "int64", "float16", ">f4", "longdouble", "object")},
    "by columns": np.asfortranarray(A),
    "reversed": A[::-1, ::-1].copy()[::-1, ::-1],
    "strided": np.repeat(A, 2, axis=1)[:, ::2],
    "read-only": np.broadcast_to(A, (2, 2)),
    "unmasked": np.ma.array(A),
    "sparse": scipy.sparse.csr_array(A),
    "rows": [A[0], tuple(A[1])],
    "fractions": [[Fraction(k) for k in row] for row in A],
    "frame": pd.DataFrame(A, index=[7, 3], columns=["b", "a"]),
    "nullable frame": pd.DataFrame(A).convert_dtypes(),
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_any_holder_gives_the_same_problem(holder):
    problem = ocdsl.parse(TEXT, A=holder)
    np.testing.assert_array_equal(problem.params["twice"], 2 * A)
    assert problem.solve().objective == pytest.approx(OPTIMUM)


@pytest.mark.parametrize(
    "value",
    [
        A * 1j,
        (A * 1j).astype(object),
        A.astype(str),
        A.astype("timedelta64[s]"),
        np.ma.masked_equal(A, 2),
        pd.DataFrame([[0, None], [2, 3]], dtype="Float64"),
        [[0, 1], [2]],
        np.empty((0, 2)),
        np.ones(3),
        None,
        {"a": 1},
        10**400,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_such_array_is_refused(value):
    with pytest.raises(ocdsl.ProblemError):
        ocdsl.parse(TEXT, A=value)


def test_a_problem_keeps_its_own_copy():
    mine = A.copy()
    problem = ocdsl.parse(TEXT).with_params(A=mine)
    mine[:] = 0
    for value in problem.params.values():
        value[:] = 9
    for same in (problem, problem.with_params(start=[1, 0]), pickle.loads(pickle.dumps(problem))):
        np.testing.assert_array_equal(same.params["twice"], 2 * A)
        assert same.solve().objective == pytest.approx(OPTIMUM)


@pytest.mark.parametrize("holder", [np.array, pd.DataFrame, lambda rows: map(pd.Series, rows)])
def test_a_sweep_goes_along_the_first_axis(holder):
    table = ocdsl.parse(TEXT, A=A).sweep({"start": holder([[1, 0], [2, 0], [3, 0]])})
    assert table["objective"] == pytest.approx(OPTIMUM * np.array([1, 4, 9]))


def test_a_controller_follows_an_array_that_changes_in_place():
    controller = ocdsl.parse("""
        param goal = [0, 0]
        time t in 0..1
        state x[2] = 0
        control u[2]
        next(x) = x + u
        minimize total(u @ u) + final(norm(x - goal)^2)
    """).controller("direct")
    goal = pd.Series([2.0, 4.0])
    assert controller(pd.Series([0, 0]), params={"goal": goal}) == pytest.approx([1, 2], abs=1e-5)
    goal[1] = 8
    assert controller([0, 0], params={"goal": goal}) == pytest.approx([1, 4], abs=1e-5)

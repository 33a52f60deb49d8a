"""On a Dask cluster of processes, answers are those of one machine, bit for bit."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import ocdsl
from ocdsl.methods import cluster as spread

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def launches(monkeypatch):
    """The numbers that came back from each launch on the cluster."""
    sizes, launch = [], spread._launch

    def counted(client, kernel, tasks, bound, rows):
        launch(client, kernel, tasks, bound, rows)
        sizes.append(sum(bound[place].size for place in rows))

    monkeypatch.setattr(spread, "_launch", counted)
    return sizes


def test_rollouts_send_only_their_sums(client, problems, launches):
    problem, options = ocdsl.load(problems / "double_slit.oc"), {"seed": 5, "samples": 2_000_000}
    assert problem.solve(client=client, **options).to_dict() == problem.solve(**options).to_dict()
    assert 0 < sum(launches) < 2_000_000 / 4


def test_learning(client, problems, launches):
    problem = ocdsl.load(problems / "log_state.oc")
    options = {"seed": 5, "iterations": 5, "guide": None, "steps": 64}
    assert (
        problem.solve("pice", client=client, **options).to_dict()
        == problem.solve("pice", **options).to_dict()
    )
    assert len(launches) > 5


def test_rows_of_a_sweep_with_data_that_the_workers_cannot_read(client, tmp_path):
    (tmp_path / "aim.csv").write_text("aim\n1\n2\n")
    (tmp_path / "a.oc").write_text(
        'param T = 1, cap = 1, aim = load("aim.csv", "aim")\ntime t in [0, T]\nstate x = 0\n'
        "control u in [-cap, cap]\nx' = u\nlet gap = aim[2] - x\nrequire final(x) >= aim[1]\n"
        "minimize integral(u^2) + final(gap^2)"
    )
    problem, over = ocdsl.load(tmp_path / "a.oc"), {"cap": [0.4, 2], "T": [1, 2, 3]}
    (tmp_path / "aim.csv").unlink()
    for independent in (False, True):
        here, there = (problem.sweep(over, independent=independent, client=c) for c in (None, client))
        assert there.columns()["status"] == here.columns()["status"] == ["infeasible"] * 2 + ["solved"] * 4
        assert there["objective"] == pytest.approx(here["objective"], rel=1e-9, nan_ok=True)
        assert there["objective"][-1] == pytest.approx(1, rel=1e-6)
        assert there.rows[-1].solution["gap"][-1] == pytest.approx(0.5, rel=1e-6)


def test_a_sampled_sweep_from_the_command_line(client, problems):
    path, over = problems / "delayed_choice.oc", "x0=[0.2, 0.5]"
    flags = ["--over", over, "--option", "samples=4000", "--json", "--cluster", client.scheduler.address]
    printed = json.loads(
        subprocess.check_output(
            [sys.executable, "-c", "import ocdsl.cli as c; c.main()", "sweep", path, *flags]
        )
    )
    seed = printed["rows"][0]["seed"]
    assert printed == ocdsl.load(path).sweep({"x0": [0.2, 0.5]}, seed=seed, samples=4000).to_dict()


def test_a_worker_that_is_killed_in_the_middle_of_a_launch(client, problems, tmp_path, monkeypatch):
    piece, flag = spread._piece, tmp_path / "killed"

    def fatal(*arguments):
        if arguments[-2] > 0 and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return piece(*arguments)

    problem, options = ocdsl.load(problems / "double_slit.oc"), {"seed": 5, "samples": 200_000}
    expected = problem.solve(**options).to_dict()
    monkeypatch.setattr(spread, "_piece", fatal)
    assert problem.solve(client=client, **options).to_dict() == expected
    assert flag.exists()


def test_what_cannot_run_there_is_refused(problems, monkeypatch):
    monkeypatch.setattr(spread, "_PATIENCE", 0.2)
    with pytest.raises(ocdsl.ProblemError, match="this is 'direct'"):
        ocdsl.load(problems / "spring.oc").solve(client="unused")
    problem = ocdsl.load(problems / "double_slit.oc")
    with socket.socket() as silent, pytest.raises(ocdsl.ProblemError, match="cannot reach"):
        silent.bind(("127.0.0.1", 0))
        problem.solve(client=f"127.0.0.1:{silent.getsockname()[1]}")
    with pytest.raises(ocdsl.ProblemError, match="cannot be 3"):
        problem.solve(client=3)


def test_problems_and_solutions_can_be_pickled(problems):
    problem = pickle.loads(pickle.dumps(ocdsl.load(problems / "double_slit.oc", x0="1 + 1")))
    solution = problem.solve(seed=1, samples=4000)
    x = np.linspace(-1, 1, 5)
    before = solution.policy(0.5, x)
    assert problem.params["x0"] == 2
    assert np.array_equal(pickle.loads(pickle.dumps(solution)).policy(0.5, x), before)

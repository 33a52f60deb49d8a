"""A saved solution opens whole, now and in later releases. A bad archive gets a message."""

import dataclasses
import json
import pkgutil
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import ocdsl
from ocdsl.results.archive import KINDS
from ocdsl.results.solution import Deferred, StateFunction

SAVED = Path(__file__).parent / "format_1"
REWARD = """
    time t in [0, 1]
    state x = 1, file = 0
    control u
    let twice = 2*x
    x' = u
    file' = x
    maximize -integral(u^2/2) - final(x^2)
"""
AGENTS = """
    param nu = 1
    time t in [0, 1]
    state x[2] = [-0.2, 0.3]
    control u[2]
    noise W[2] ~ wiener(nu)
    let weight = load("data.csv", "weight")
    dx = u*dt + dW
    require final(x[a]) in {-1, 1} for a in 1..2
    maximize -integral(u @ u / 2) - final(weight[1]*x[1]*x[2] + weight[2]*x[1])
"""
WALKERS = """
    param nu = 1
    time t in 1..4
    state x[3] in 0..1 = [0, 1, 0]
    noise flip[3] ~ bernoulli(0.3)
    let weight = load("data.csv", "weight")
    next(x) = abs(x - flip)
    minimize total(nu*kl(flip)) + final(weight[1]*x[1]*x[2] + weight[2]*x[2]*x[3] - x[1]*x[3])
"""


def reopened(solution, folder):
    solution.save(folder / "run.npz")
    return ocdsl.load_solution(folder / "run.npz")


def start(solution):
    return solution.t[0], np.concatenate([np.ravel(solution[name][0]) for name in solution.states])


def assert_same(a, b):
    a = a.function if isinstance(a, Deferred) else a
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


@pytest.mark.parametrize(
    ("name", "method"),
    [
        (None, "riccati"),
        (None, "direct"),
        (None, "pmp"),
        ("inventory", "dp"),
        ("bandit", "dp"),
        ("kl_chain", "kl"),
    ],
)
def test_it_opens_whole(name, method, problems, tmp_path):
    solution = (ocdsl.load(problems / f"{name}.oc") if name else ocdsl.parse(REWARD)).solve(method)
    assert_same(solution, reopened(solution, tmp_path))


@pytest.mark.parametrize(
    ("text", "method", "inference", "point", "calls"),
    [
        (AGENTS, "coordination", None, (0.4, [0.5, 0.1]), ["policy", "value"]),
        (WALKERS, "kl", "exact", (2, [1, 1, 0]), ["policy", "value", "law"]),
        (WALKERS, "kl", "bp", (2, [1, 1, 0]), ["policy", "value", "law"]),
    ],
    ids=["coordination", "exact", "bp"],
)
def test_what_infers_afresh_keeps_its_params_and_data(text, method, inference, point, calls, tmp_path):
    (tmp_path / "data.csv").write_text("weight\n0.7\n-0.4\n")
    (tmp_path / "agents.oc").write_text(text)
    solution = ocdsl.load(tmp_path / "agents.oc", nu=0.5).solve(method, inference=inference)
    (tmp_path / "data.csv").unlink()
    opened = reopened(reopened(solution, tmp_path), tmp_path)
    assert_same(solution, opened)
    assert opened.value(*start(opened)) == pytest.approx(solution.objective)
    for call in calls:
        expected = getattr(solution, call)(*point)
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(getattr(opened, call)(*point), expected)


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.npz")), ids=lambda path: path.stem)
def test_format_1_still_opens(path):
    """These files are never written again. Beside each is what it gave, at one point, before it was saved."""
    solution = ocdsl.load_solution(path)
    expected = json.loads((SAVED / "expected.json").read_text())[path.stem]
    t, x = expected.pop("t"), expected.pop("x")
    for call, value in expected.items():
        np.testing.assert_allclose(getattr(solution, call)(t, x), value, rtol=1e-9, atol=1e-12)


def test_every_kind_is_listed_documented_and_in_a_file_of_format_1():
    root = Path(ocdsl.__file__).parent
    code = "".join(path.read_text("utf-8") for path in root.rglob("*.py"))
    assert set(re.findall(r'^    kind: ClassVar\[str\] = "(\w+)"', code, re.MULTILINE)) == set(KINDS)
    assert all(pkgutil.resolve_name(home).kind == kind for kind, home in KINDS.items())
    saved = "".join(str(dict(np.load(path))["solution"]) for path in SAVED.glob("*.npz"))
    assert set(re.findall(r'"function": "(\w+)"', saved)) == set(KINDS)
    manual = (SAVED.parents[2] / "docs" / "files.md").read_text("utf-8")
    assert all(f"`{kind}`" in manual for kind in KINDS)


def edited(name, path, old="", new="", **entries):
    with np.load(SAVED / f"{name}.npz") as arrays:
        text = str(arrays["solution"])
        assert old in text
        np.savez(path, **{**arrays, "solution": text.replace(old, new), **entries})


def bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("solution.npy", bytes(2**26 + 1))


def boast(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("t.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(
            entry, {"descr": "<f8", "fortran_order": False, "shape": (2**55,)}
        )


BAD = {
    "text": (lambda path: path.write_text("no archive"), "damaged"),
    "empty": (lambda path: path.touch(), "damaged"),
    "missing": (lambda path: None, "No such file"),
    "folder": (lambda path: path.mkdir(), "cannot read"),
    "other arrays": (lambda path: np.savez(path, a=1), "not a solution"),
    "later": (lambda path: np.savez(path, format_version=99), "format 99, from a later release"),
    "kind": (
        lambda path: edited("riccati", path, "affine_feedback", "os:system"),
        "unknown kind 'os:system'",
    ),
    "field": (lambda path: edited("riccati", path, '"edges"', '"edge"'), "damaged"),
    "short": (lambda path: edited("riccati", path, t=np.zeros(1)), "damaged"),
    "pickle": (lambda path: edited("riccati", path, t=np.array([{}])), "damaged"),
    "deep": (lambda path: edited("riccati", path, solution="[" * 10**5), "damaged"),
    "bomb": (bomb, "would unpack to 67 MB"),
    "boast": (boast, "damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_refused(name, tmp_path):
    make, message = BAD[name]
    make(tmp_path / "bad.npz")
    with pytest.raises(ocdsl.ProblemError, match=message):
        ocdsl.load_solution(tmp_path / "bad.npz")


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    whole, rng = (SAVED / "riccati.npz").read_bytes(), np.random.default_rng(0)
    solution = ocdsl.load_solution(SAVED / "riccati.npz")
    for place in rng.integers(len(whole), size=40):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x15]) + whole[place + 1 :]):
            (tmp_path / "bad.npz").write_bytes(content)
            try:
                assert_same(solution, ocdsl.load_solution(tmp_path / "bad.npz"))
            except ocdsl.ProblemError as error:
                assert "damaged" in str(error) or "unpack" in str(error)


def test_a_saved_problem_reads_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private.csv").write_text("weight\n1\n2\n")
    edited("coordination", "run.npz", 'load(\\"data.csv', 'load(\\"private.csv')
    with pytest.raises(ocdsl.ProblemError, match="there is no file 'private"):
        ocdsl.load_solution("run.npz").policy(0, [0, 0])

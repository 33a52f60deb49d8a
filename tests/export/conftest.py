import ctypes
import importlib.util
import shutil
import subprocess

import pytest

import ocdsl

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]


@pytest.fixture(scope="session")
def problem(problems):
    """From a bundled problem's name, or from text."""
    return lambda given: ocdsl.parse(given) if "\n" in given else ocdsl.load(problems / f"{given}.oc")


@pytest.fixture(scope="session")
def module(tmp_path_factory):
    def generate(problem, **options):
        (path,) = problem.generate("numba", tmp_path_factory.mktemp("numba") / "model.py", **options)
        spec = importlib.util.spec_from_file_location("model", path)
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return loaded

    return generate


@pytest.fixture
def run(tmp_path):
    """Runs a command in the test's folder, and gives what it printed."""

    def checked(program, *arguments, **more):
        if not (shutil.which(program) or (tmp_path / program).exists()):
            pytest.skip(f"needs {program}")
        done = subprocess.run([program, *arguments], cwd=tmp_path, text=True, capture_output=True, **more)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return checked


@pytest.fixture
def gcc(run):
    return lambda *arguments: run("gcc", *STRICT, *arguments, "-lm")


@pytest.fixture
def library(tmp_path, gcc):
    """A function that calls the generated C by name: with arrays, None, floats, and ints of any width."""

    def generate(problem, **options):
        problem.generate("c", tmp_path / "model.c", **options)
        gcc("-shared", "-fPIC", "model.c", "-o", "model.so")
        loaded = ctypes.CDLL(str(tmp_path / "model.so"))

        def call(name, *arguments, returns=ctypes.c_int):
            kinds = {float: ctypes.c_double, int: ctypes.c_int64, type(None): lambda _: None}
            function = getattr(loaded, f"model_{name}")
            function.restype = returns
            return function(*(kinds[type(a)](a) if type(a) in kinds else a.ctypes for a in arguments))

        return call

    return generate

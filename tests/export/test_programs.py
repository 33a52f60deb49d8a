"""Generated files in programs of their own."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_OCDSL = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ocdsl", "ocdsl_codegen", "ocdsl_grammar"]))
runpy.run_path("swing_up.py")
"""
TWO_MODELS = """
#include <stdio.h>
#include "slit.h"
#include "wells.h"

static double memory[wells_MPPI_MEMORY];
static char work[wells_mppi_WORK + 1];

int main(void) {
    double x = 0, u, controls[3 * 5] = {0}, states[3 * 6], costs[3];
    int status = wells_mppi_in(memory, 0, &x, NULL, 1, &u, work + 1);
    status |= wells_rollouts(0, &x, controls, 3, 5, 0.1, NULL, 1, states, costs);
    x = 7;
    printf("%.17g", slit_cost_to_go(&x, NULL, 4001, 6, 1));
    return status;
}
"""


def assert_balanced(printed):
    state = {name: float(value) for name, value in (line.split(" = ") for line in printed.splitlines())}
    assert abs(state["theta"]) > 3
    assert state["x"] == pytest.approx(0.5, abs=0.25)


def test_the_numpy_example(problem, run, tmp_path):
    problem("cart_pole_mppi").generate("numba", tmp_path / "cart_pole.py")
    shutil.copy(EXAMPLES / "swing_up.py", tmp_path)
    assert_balanced(run(sys.executable, "-c", WITHOUT_OCDSL))


def test_the_c_example(problem, run, gcc, tmp_path):
    problem("cart_pole_mppi").generate("c", tmp_path / "cart_pole.c")
    gcc("-O3", "-march=native", "-I.", EXAMPLES / "swing_up.c", "cart_pole.c")
    assert_balanced(run("./a.out"))


def test_two_models_link_into_cpp_under_the_sanitizers(problem, run, gcc, tmp_path):
    slit = problem("double_slit")
    slit.generate("c", tmp_path / "slit.c", horizon=2)
    problem("two_wells").generate("c", tmp_path / "wells.c", samples=70, warmup=2)
    (tmp_path / "main.cpp").write_text(TWO_MODELS)
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    gcc(*checks, "-c", "slit.c", "wells.c")
    run("g++", "-Wall", "-Wextra", "-Werror", *checks, "main.cpp", "slit.o", "wells.o")
    printed = run("./a.out", env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"})
    assert 0 < float(printed) < 50
    exported = [line for line in run("nm", "-g", "slit.o").splitlines() if " T " in line or " C " in line]
    assert all(line.split()[-1].startswith("slit_") for line in exported)


@pytest.mark.parametrize("name", ["racing_car", "goddard_three_phase", "two_ovens", "brownian_bridge"])
def test_other_classes_compile_cleanly(problem, gcc, tmp_path, name):
    source, header = problem(name).generate("c", tmp_path / "model.c")
    gcc("-c", source.name)
    assert "int model_initial_state(" in header.read_text("utf-8")


def test_gcc_vectorises_the_paths(problem, gcc, tmp_path):
    if "__FMA__" not in gcc("-march=native", "-dM", "-E", "-x", "c", os.devnull):
        pytest.skip("needs x86 with fused multiply-adds")
    problem("risk_sensitive").generate("c", tmp_path / "risk.c")
    assembly = gcc("-O3", "-march=native", "-S", "risk.c", "-o", "-")
    # The root is in the long loop that draws the noise.
    assert re.search(r"vsqrtpd\s+%[yz]mm", assembly)


def test_cuda_compiles(problem, run, tmp_path):
    problem("two_wells").generate("cuda", tmp_path / "wells.cu")
    run("nvcc", "-std=c++17", "-Werror", "all-warnings", "-c", "wells.cu")
    assert " T wells_cost_to_go\n" in run("nm", "wells.o")

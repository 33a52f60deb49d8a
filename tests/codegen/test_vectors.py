"""The machine code of the maths and the noise is as wide as the processor allows."""

import platform
import re

import pytest

from ocdsl_codegen import F32, F64, I32, U32, U64, Kernel, Noise, maths, vector_lanes
from ocdsl_codegen.compiler import assembly

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64") or vector_lanes(F32) < 8, reason="reads AVX assembly"
)
UNARY = [
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "exp",
    "log",
    "sqrt",
    "sign",
    "floor",
    "ceil",
]
BINARY = ["atan2", "power", "mod", "minimum", "maximum"]


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_no_arithmetic_is_narrow_and_only_the_redo_is_a_call(type):
    k = Kernel("wide", 2 * vector_lanes(type))
    rows = k.scratch("rows", type)
    noise = Noise(k.scalar("seed", U64), k.scalar("stream", U32), k.lane.astype(U64))
    with k.loop(k.scalar("steps", I32)) as step:
        x, y, *rest = noise.normals(step, type)
        results = [getattr(maths, name)(x) for name in UNARY] + [
            getattr(maths, name)(x, y) for name in BINARY
        ]
        for n, value in enumerate(results + rest):
            rows[step + n] = value
    body = re.search(r"^kernel_wide_\w+:.*?^\.Lfunc_end", assembly(k), re.M | re.S)[0]
    arithmetic = re.findall(r"^\s+v(?:(?:add|sub|mul|div|sqrt|fn?m\w+)[ps][sd]|pmuludq)\s.*", body, re.M)
    register = "%zmm" if vector_lanes(F32) == 16 else "%ymm"
    assert len(arithmetic) > 300
    assert [line for line in arithmetic if register not in line] == []
    assert len(re.findall(r"^\s+call", body, re.M)) == 3  # sin, cos and fmod

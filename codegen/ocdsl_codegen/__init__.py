"""A small kernel IR with its back ends, vector maths and random numbers. It knows nothing about control."""

from ocdsl_codegen.chain import chained
from ocdsl_codegen.compiler import compile_kernel, vector_lanes
from ocdsl_codegen.gpu.launch import OnGpu
from ocdsl_codegen.kernel import Argument, Kernel, Variable
from ocdsl_codegen.launch import Compiled, share
from ocdsl_codegen.noise import Noise
from ocdsl_codegen.rows import Rows
from ocdsl_codegen.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Operand,
    Type,
    Value,
    any_lane,
    clamp,
    fma,
    lane_min,
    lane_sum,
    select,
)

__all__ = [
    "BOOL", "F32", "F64", "I32", "I64", "U32", "U64", "Argument", "Compiled", "Kernel", "Noise", "OnGpu",
    "Operand", "Rows", "Type", "Value", "Variable", "any_lane", "chained", "clamp", "compile_kernel", "fma",
    "lane_min", "lane_sum", "select", "share", "vector_lanes",
]  # fmt: skip

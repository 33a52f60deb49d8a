"""Lowered expressions against the model's own evaluator."""

import numpy as np
import pytest

import ocdsl
from ocdsl.lowering.kernel import Lowering, Window
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl_codegen import F32, F64, I32, Kernel, compile_kernel
from ocdsl_codegen.kernel import walk
from ocdsl_codegen.targets.llvm import print_llvm
from ocdsl_codegen.targets.numpy import evaluate

LANES = 16
HEAD = """
param n = 3, c = 0.7, xs = [-2, -0.5, 0, 1, 3], ys = [1, 4, 2, 2, 5]
param A = [[sin(c*i + j^2) for j in 1..n] for i in 1..n], Z = [[c*i^2 - i*j for j in 1..5] for i in 1..5]
time t in [0, 1]
state a = 0, b = 0, x[n] = 0, P[n, 2] = 0
a' = 0
b' = 0
x' = 0
P' = 0
"""
SCALARS = [
    "sin(a)*cos(a) + tan(b/4) + asin(a/9) + acos(b/9) + atan(a) + atan2(a, b)",
    "sinh(a) + cosh(b) + tanh(a) + exp(b) + log(1 + a^2) + sqrt(abs(b))",
    "sign(a) + floor(b) + ceil(a) + mod(a, b) + mod(b, -c) + wrap(5*a) + clip(a, -1, c) + min(a, b, c)",
    "a^3 - b^-2 + abs(a)^2.5 + abs(b)^c + abs(a)^(1/3) + c^b + (a/2)^7 + abs(b)^-0.5 + a/c + b/3",
    "(log(a) if a > 0 and not b <= c else 2) + (a == b) + (a != 0 or b < 1) + (a < b)*(b < 2)",
    "exp(-c*t)*a + (b if t < 0.3 else sin(t)) + t",
    "interp(a, xs, ys) + interp(a, b, xs, xs, Z) + interp(t, xs, ys)",
    "ys[ceil(abs(a))] + Z[ceil(abs(b)), ceil(abs(a)) + 2] + x[ceil(abs(a))] + [a, b, c][ceil(abs(b))]",
    "(ys[floor(9*a)] if 1 <= 9*a <= 5 else 0) + (x[floor(1e30*b)] if 1 <= 1e30*b <= n else 1)",
]
FAMILIES = [
    "A @ x + sin(x)",
    "x @ A @ x + norm(x) + prod(1 + x/9) + max(x) - min(x)",
    "all(x[i] < 2 for i in 1..n) + any(x[i] > 2 for i in 1..n)",
    "sum(1/norm(P[i] - P[j]) for i in 1..n, j in 1..n if i < j)",
    "[sum(cos(x[i] - x[j])*sin(c*i*j)*j for j in 2..n) for i in 1..n]",
    "[x[max(i - 1, 1)] - x[mod(i, n) + 1]*sin(i*t) + (x[i + 1] if i < n else 0) for i in 1..n]",
    "transpose(P) @ tanh(A @ tanh(A @ P))",
    "[interp(x[i], xs, ys) + (A @ x)[ceil(abs(x[i]))] for i in 1..n]",
    "P",
]


def build(formula, real=F64, **params):
    model = ocdsl.parse(f"{HEAD}let e = {formula}\nminimize final(a)", **params).model
    expr, k = model.lets["e"], Kernel("lowered", LANES)
    lowering = Lowering(k, real, [model.time.symbol])
    given, out, count = k.input("given", real), k.output("out", real), size(model.x)
    states, results = k.scratch("states", real, count), k.scratch("results", real, expr.size)
    with k.loop(count) as n:
        states[n] = given[k.lane * count + n]
    offsets = np.cumsum([0, *(x.size for x in model.x)]).tolist()
    bindings = {x: Window(states, offset) for x, offset in zip(model.x, offsets, strict=False)}
    lowering.scope(bindings, k.scalar("row", I32)).assign([(Window(results), expr)])
    with k.loop(expr.size) as n:
        out[k.lane * expr.size + n] = results[n]
    return model, lowering


def check(formula, real, run, **params):
    model, lowering = build(formula, real, **params)
    expr, time = model.lets["e"], model.time.symbol
    points = np.random.default_rng(0).uniform(-3, 3, (LANES, size(model.x))).astype(real)
    tables, out = (
        lowering.arguments(model.value, model.at({time: [0.1, 0.6]})),
        np.zeros((LANES, expr.size), real),
    )
    run(lowering.kernel, 1, tables | {"given": points, "out": out, "row": 1})
    expected = flatten(model.at({time: 0.6, **unflatten(model.x, points)}), [expr])
    tolerance = 2000 * float(np.finfo(real).eps)
    assert np.isfinite(expected).all()
    assert out == pytest.approx(expected, rel=tolerance, abs=tolerance)


def compiled(kernel, tasks, arguments):
    compile_kernel(kernel)(tasks, arguments)


@pytest.mark.parametrize("real", [F32, F64], ids=str)
@pytest.mark.parametrize("formula", SCALARS + FAMILIES)
def test_written_out(formula, real):
    check(formula, real, evaluate)


@pytest.mark.parametrize("formula", FAMILIES)
@pytest.mark.parametrize("n", [12, 90])
def test_as_loops(formula, n):
    check(formula.replace("A @ tanh(A @ P)", "A @ tanh(A @ P/n)/n"), F64, compiled, n=n)


def operations(formula, **params):
    return [o for o in build(formula, **params)[1].kernel.live() if o.varying]


@pytest.mark.parametrize("formula", FAMILIES)
def test_a_large_family_does_not_make_a_larger_kernel(formula):
    assert len(operations(formula, n=200)) == len(operations(formula, n=300)) < 1000


def test_params_and_tables_are_arguments():
    formula = " + ".join(SCALARS)
    sources = [print_llvm(build(formula, **p)[1].kernel, "f") for p in ({}, {"c": 3, "ys": [5, 4, 3, 2, 1]})]
    assert sources[0] == sources[1]


def test_what_needs_no_state_is_not_computed_in_the_kernel():
    kernel = build("a*exp(sin(c*t)) + b/log(c)")[1].kernel
    assert [o.op for o in walk(kernel.body) if o.type == F64 and o.op not in ("load", "keep", "store")] == [
        "mul",
        "mul",
        "add",
    ]


def test_sine_and_cosine_of_a_state_share_their_work():
    assert len(operations("sin(a) + cos(a)")) < len(operations("sin(a) + cos(b)")) - 15

"""The vector maths against the C library in higher precision, on every back end."""

import itertools

import numpy as np
import pytest

from ocdsl_codegen import F32, F64, I32, Kernel, maths
from ocdsl_codegen.kernel import walk

# The reference, and the most units in the last place that ours may be from it.
UNARY = {
    maths.sin: (np.sin, 2),
    maths.cos: (np.cos, 2),
    maths.tan: (np.tan, 4),
    maths.asin: (np.arcsin, 4),
    maths.acos: (np.arccos, 4),
    maths.atan: (np.arctan, 3),
    maths.sinh: (np.sinh, 3),
    maths.cosh: (np.cosh, 2),
    maths.tanh: (np.tanh, 3),
    maths.exp: (np.exp, 2),
    maths.log: (np.log, 2),
    maths.sqrt: (np.sqrt, 0.51),
    abs: (np.abs, 0),
    maths.sign: (np.sign, 0),
    maths.floor: (np.floor, 0),
    maths.ceil: (np.ceil, 0),
}
BINARY = {
    maths.atan2: (np.arctan2, 3),
    maths.power: (np.power, 3),
    maths.mod: (np.mod, 0.51),
    maths.minimum: (np.minimum, 0),
    maths.maximum: (np.maximum, 0),
}
EITHER_ZERO = (maths.sign, maths.minimum, maths.maximum)


def special(type):
    info = np.finfo(type)
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, info.eps, 0.5, 1 - info.epsneg, 1]
    sizes += [1 + info.eps, 2, 2.5, 3, 88.8, 89.3, 104, 709.9, 710.4, 745, 2**24 - 1, 2.0**53 - 1]
    sizes += [info.max / 1.5, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], type)


def any_bits(rng, type, count):
    return np.frombuffer(rng.bytes(count * type.itemsize), type)


def computed(run, lanes, functions, *inputs):
    type, count = inputs[0].dtype, len(inputs[0])
    k = Kernel("maths", lanes)
    arrays, results = [k.input(str(n), type) for n in range(len(inputs))], k.output("results", type)
    tasks = -(-count // lanes)
    with k.paths(1) as path:
        index = path.astype(I32)
        for row, function in enumerate(functions):
            results[index + row * tasks * lanes] = function(*(array[index] for array in arrays))
    out = np.zeros((len(functions), tasks * lanes), type)
    run(k, tasks, {"results": out} | {str(n): values for n, values in enumerate(inputs)})
    return out[:, :count]


def check(run, lanes, functions, *inputs):
    results = computed(run, lanes, functions, *inputs)
    for (function, (reference, allowed)), ours in zip(functions.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = reference(*(values.astype(np.longdouble) for values in inputs))
            rounded = exact.astype(ours.dtype)
            unit = np.spacing(np.minimum(abs(rounded), np.finfo(ours.dtype).max / 1.5))
            same = (ours == rounded) | (np.isnan(ours) & np.isnan(rounded))
            right = same | (abs(ours - exact) / unit <= allowed)
        if function not in EITHER_ZERO:
            right &= (rounded != 0) | (np.signbit(ours) == np.signbit(rounded))
        assert right.all(), (function, [x[~right][:5] for x in inputs], ours[~right][:5], rounded[~right][:5])


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_functions_of_one_argument(run, lanes, type):
    rng = np.random.default_rng(1)
    near_zeros = np.round(10 ** rng.uniform(0, 14, 8000)) * (np.pi / 2)
    ranges = [rng.uniform(-reach, reach, 8000) for reach in (1, 4, 110, 750, 3e5)]
    ordinary = np.concatenate([near_zeros, 1 + rng.normal(0, 1e-4, 2000), *ranges]).astype(type)
    check(run, lanes, UNARY, np.concatenate([special(type), any_bits(rng, type, 20000), ordinary]))


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_functions_of_two_arguments(run, lanes, type):
    rng, n = np.random.default_rng(2), 10000
    base, whole = rng.uniform(0.5, 2, n), rng.integers(-30, 30, n)
    pairs = [
        np.array(list(itertools.product(special(type), repeat=2))).T,
        (any_bits(rng, type, n), any_bits(rng, type, n)),
        rng.normal(0, 3, (2, n)),
        (rng.normal(0, 3, n), whole),
        (whole * base, base),
        (base, rng.uniform(-1, 1, n) * np.log(np.finfo(type).max) / np.log(base)),  # nearly overflows
    ]
    check(run, lanes, BINARY, *(np.concatenate([p[side].astype(type) for p in pairs]) for side in (0, 1)))


def test_uniform_arguments_take_the_same_route(run):
    k = Kernel("uniform", 4)
    x, out = k.scalar("x", F64), k.output("out", F64)
    out[0], out[1], out[2] = maths.sin(x), maths.cos(x), maths.mod(x, 7)
    results = np.zeros(3)
    run(k, 1, {"x": 1e22, "out": results})
    assert results == pytest.approx([-0.8522008497671888, 0.5232147853951389, 10**22 % 7], rel=1e-15)


def test_sine_and_cosine_share_their_work():
    k = Kernel("shared", 4)
    x = k.lane.astype(F64)
    maths.sin(x)
    before = sum(operation.op == "fma" for operation in walk(k.body))
    maths.cos(x), maths.tan(x)
    assert sum(operation.op == "fma" for operation in walk(k.body)) == before

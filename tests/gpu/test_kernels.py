"""The IR means the same in CUDA."""

import numpy as np
import pytest

from ocdsl_codegen import (
    F32,
    F64,
    I32,
    U32,
    U64,
    Kernel,
    Noise,
    OnGpu,
    Rows,
    any_lane,
    lane_min,
    lane_sum,
    maths,
    select,
)
from ocdsl_codegen.gpu import launch
from ocdsl_codegen.targets.cuda import print_cuda
from ocdsl_codegen.targets.numpy import evaluate


def both(kernel, tasks, arguments):
    """The arguments after a launch on the GPU, and after one of the interpreter."""
    found, wanted = ({name: np.copy(value)[()] for name, value in arguments.items()} for _ in range(2))
    OnGpu(kernel)(tasks, found)
    evaluate(kernel, tasks, wanted)
    return found, wanted


def tally():
    k = Kernel("tally", 32)
    out = k.output("out", F64)
    with k.loop(20):
        out[0] = out[0] * 2 + 1
    return k


def test_reductions_memory_and_exits_equal_the_interpreters_to_the_bit(gpu, monkeypatch):
    k = Kernel("mixed", 32)
    x, sums, each = k.input("x", F32), k.output("sums", F64), k.output("each", F32)
    short, long, late = k.scratch("short", F32, 5), k.scratch("long", F32, 400), k.scratch("late", F32)
    with k.paths(3) as path:
        own = x[path.astype(I32)]
        for scratch in (short, long, late):
            with k.loop(scratch.size) as n:
                scratch[n] = own + n.astype(F32)
        each[path.astype(I32)] = short[k.lane] + long[k.lane << 4] + late[k.lane - 3]
        sums[4 * k.task] += lane_sum(own).astype(F64)
        sums[4 * k.task + 1] = maths.minimum(sums[4 * k.task + 1], lane_min(own).astype(F64))
        # These read what other lanes have just written, and then what has just been added.
        sums[4 * k.task + 2] += lane_sum(each[path.astype(I32) ^ 5]).astype(F64) + sums[4 * k.task]
        old = sums[4 * k.task + 3]
        sums[4 * k.task + 3] = 1000
        sums[4 * k.task + 3] = old + 1
        k.exit_if(any_lane(own > 2200))
    monkeypatch.setattr(launch, "_MOST_SCRATCH", 110_000)  # two warps take the five tasks
    values = np.random.default_rng(0).normal(0, 1e3, 480).astype(F32)
    found, wanted = both(k, 5, {"x": values, "sums": np.zeros(20), "each": np.zeros(470, F32), "late": 7})
    assert ("launch", 2) in gpu and len(set(wanted["sums"][3::4])) > 1
    assert np.array_equal(found["sums"], wanted["sums"]) and np.array_equal(found["each"], wanted["each"])


def test_a_spread_loop_gives_what_a_plain_one_does(gpu):
    k = Kernel("spread", 32)
    out, count = k.output("out", F64), k.scalar("count", I32)
    with k.spread(count) as n:
        total = k.variable(n.astype(F64), varying=False)
        with k.loop(n & 3):
            total.value += 1
        out[n] += total.value
    with k.spread(count) as n:
        out[count + n] = out[count - 1 - n]
    out[0] = out[count]
    found, wanted = both(k, 1, {"out": np.ones(150), "count": 70})
    assert np.array_equal(found["out"], wanted["out"]) and found["out"][0] == 71


def test_a_spread_loop_refuses_passes_that_depend_on_each_other():
    def summing(k, n, total):
        total.value += n

    def leaving(k, n, total):
        k.exit_if(n > 1)

    def varying(k, n, total):
        k.output("out", I32)[n + k.lane] = n

    for mistake in (summing, leaving, varying):
        k = Kernel("mistake", 32)
        total = k.variable(k.value(0, I32), varying=False)
        with pytest.raises(TypeError, match="independent"), k.spread(5) as n:
            mistake(k, n, total)
    with pytest.raises(ValueError, match="32 lanes"):
        print_cuda(Kernel("narrow", 16))


@pytest.mark.parametrize("real", [F32, F64], ids=str)
def test_functions_and_noise_hold_from_subnormals_to_infinities(gpu, real):
    k = Kernel("functions", 32)
    place, out = k.task * 32 + k.lane, k.output("out", real)
    x, noise = (
        k.input("x", real)[place],
        Noise(k.scalar("seed", U64), k.value(3, U32), place.astype(U64) << 28),
    )
    results = [f(x) for f in (maths.sin, maths.cos, maths.exp, maths.log, maths.sqrt, maths.tanh)]
    results += [maths.mod(x, 0.3), maths.power(x, 2.3), 1 / x, select(x > 0, x.like(np.inf), np.nan)]
    results += noise.normals(k.value(9, I32), real)
    for row, result in enumerate(results):
        out[row * 256 + place] = result
    rng, limits = np.random.default_rng(1), np.finfo(real)
    special = [0, np.inf, -np.inf, np.nan, limits.tiny / 8, limits.max]
    values = np.append(special, rng.normal(size=250) * 10.0 ** rng.uniform(-9, 16, 250)).astype(real)
    found, wanted = both(k, 8, {"x": values, "seed": 2**63 + 5, "out": np.zeros((len(results), 256), real)})
    np.testing.assert_allclose(found["out"][:-4], wanted["out"][:-4], rtol=4 * limits.eps)
    np.testing.assert_allclose(found["out"][-4:], wanted["out"][-4:], rtol=0, atol=16 * limits.eps)


def test_rows_are_merged_before_they_come_back(gpu):
    k = Kernel("copying", 32)
    given, sums = k.input("given", F64), k.output("sums", F64)
    with k.spread(5) as n:
        sums[5 * k.task + n] += given[5 * k.task + n]
    rows = np.random.default_rng(2).normal(size=(3, 70, 5))
    rows[1, 4, :2], rows[2, :, 1] = 1e300, 1e300  # no path survived
    rates = np.array([[0, 0, 0, 1, 2], [0, 0, 0, 1, 0.0]])
    merged = OnGpu(k).summed(210, {"given": rows}, Rows("sums", 3, rates))[:, 0]
    least = rows[:, :, :2].min(axis=1)
    wanted = (rows * np.exp((least[:, None] - rows[:, :, :2]) @ rates))[:, :, 2:].sum(axis=1)
    assert merged == pytest.approx(np.hstack([least, wanted]), rel=1e-13)
    assert [name for name, _ in gpu if name in ("send", "launch", "fetch")] == [
        "send",
        "launch",
        "launch",
        "fetch",
    ]
    assert gpu[-1] == ("fetch", 128)


def test_the_emulator_shows_a_missing_barrier(emulated, monkeypatch):
    found, wanted = both(tally(), 1, {"out": np.zeros(1)})
    assert found["out"] == wanted["out"] == 2**20 - 1
    monkeypatch.setattr(
        launch,
        "print_cuda",
        lambda *a: print_cuda(*a).replace("lane == 0 && ", "").replace("__syncwarp();", ""),
    )
    assert both(tally(), 1, {"out": np.zeros(1)})[0]["out"] != wanted["out"]
    monkeypatch.setattr(
        launch, "print_cuda", lambda *a: print_cuda(*a).replace("__syncwarp", "if (lane) __syncwarp", 1)
    )
    with pytest.raises(AssertionError, match="different barriers"):
        both(tally(), 1, {"out": np.zeros(1)})

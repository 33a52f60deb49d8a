import numpy as np
import pytest
from scipy import stats

from ocdsl_codegen import F32, F64, I32, U32, U64, Kernel, Noise, compile_kernel
from ocdsl_codegen.noise import box_muller, philox, uniform

# From the file kat_vectors of D. E. Shaw Research's Random123: four counter words, then two key words.
INPUTS = [[0] * 6, [0xFFFFFFFF] * 6, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]]
PUBLISHED = {
    7: [
        [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48],
        [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662],
        [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
    ],
    10: [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ],
}


@pytest.mark.parametrize("rounds", PUBLISHED)
def test_philox_gives_the_published_vectors(run, rounds):
    k = Kernel("philox", 4)
    given, out = k.input("given", U32), k.output("out", U32)
    words = [given[6 * k.lane + n] for n in range(6)]
    for n, word in enumerate(philox(words[:4], words[4:], rounds)):
        out[4 * k.lane + n] = word
    result = np.zeros((3, 4), np.uint32)
    run(k, 1, {"given": INPUTS, "out": result})
    assert result.tolist() == PUBLISHED[rounds]


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_extreme_bits_give_finite_normals(run, type):
    k = Kernel("extremes", 4)
    words, out = k.input("words", U32), k.output("out", type)
    radial, angular = words[k.lane >> 1], words[k.lane & 1]
    for n, value in enumerate([*box_muller(radial, angular, type), uniform(radial, type)]):
        out[4 * n + k.lane] = value
    result = np.zeros((3, 4), type)
    run(k, 1, {"words": [0, 0xFFFFFFFF], "out": result})
    assert np.hypot(*result[:2]) == pytest.approx([np.sqrt(64 * np.log(2))] * 2 + [0] * 2, abs=1e-3)
    assert ((result[2] > 0) & (result[2] < 1)).all()


def normals(type, paths, lanes=16, first=0, seed=1, stream=0):
    """Eight a path."""
    k = Kernel("normals", lanes)
    out = k.output("out", type)
    with k.paths(1) as path:
        noise = Noise(
            k.scalar("seed", U64), k.scalar("stream", U32), path.astype(U64) + k.scalar("first", U64)
        )
        with k.loop(2) as draw:
            for n, z in enumerate(noise.normals(draw, type)):
                out[8 * path.astype(I32) + 4 * draw + n] = z
    result = np.zeros((paths, 8), type)
    compile_kernel(k)(-(-paths // lanes), {"out": result, "seed": seed, "stream": stream, "first": first})
    return result


def test_normals_are_standard_and_independent():
    z = normals(F64, 200_000)
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    assert np.mean(abs(z) > 3.5) == pytest.approx(2 * stats.norm.sf(3.5), rel=0.15)
    neighbours = np.hstack(
        [z[1:], z[:-1], normals(F64, len(z), seed=2)[1:], normals(F64, len(z), stream=1)[1:]]
    )
    correlation = np.corrcoef(np.hstack([neighbours, neighbours**2]).T)
    different = np.tile(np.eye(32), (2, 2)) == 0  # a number and its own square are not independent
    assert abs(correlation[different]).max() < 4.5 / np.sqrt(len(z))


def test_a_path_does_not_depend_on_its_block_or_precision():
    z = normals(F64, 100)
    assert np.array_equal(normals(F64, 3, lanes=1, first=37), z[37:40])
    assert normals(F32, 100) == pytest.approx(z, abs=1e-4)


def test_all_64_bits_of_the_seed_and_the_path_count():
    z = normals(F64, 4)
    assert not np.isin(normals(F64, 4, seed=1 + 2**32), z).any()
    assert not np.isin(normals(F64, 4, first=2**32), z).any()

"""Counter-based random numbers: each is a function of the seed, the stream, the path and the draw.

The generator is Philox4x32 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3",
2011), with the seven rounds at which they found it to pass BigCrush.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ocdsl_codegen.maths import log_of_normal, small_sin_cos, sqrt
from ocdsl_codegen.values import F32, I32, U32, U64, Type, Value, fma, select

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Value], key: Sequence[Value], rounds: int = 7) -> list[Value]:
    """Four random 32-bit words from four counter words and two key words."""
    # Each word sits in the low half of 64 bits, as vector multipliers want it. The high half is ignored.
    a, b, c, d = (word.astype(U64) for word in counter)
    first, second = (word.astype(U64) for word in key)
    for _ in range(rounds):
        p, q = (a & _WORD) * _MULTIPLIERS[0], (c & _WORD) * _MULTIPLIERS[1]
        a, b, c, d = (q >> 32) ^ (b ^ first), q, (p >> 32) ^ (d ^ second), p
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return [word.astype(U32) for word in (a, b, c, d)]


def uniform(word: Value, type: Type) -> Value:
    """A number strictly between 0 and 1, from a word's upper 31 bits."""
    u = fma((word >> 1).view(I32).astype(type), 2.0**-31, 2.0**-32)
    below_one = 1 - 2.0**-24
    return select(u < below_one, u, below_one) if type == F32 else u


def box_muller(radial: Value, angular: Value, type: Type) -> tuple[Value, Value]:
    """Two independent standard normals from two words. Both precisions give the same, to rounding."""
    radius = sqrt(-2 * log_of_normal(uniform(radial, type)))
    # Doubling an angle within ±π/4 covers half the circle, and the word's spare bit picks which half.
    radius = select((radial & 1).eq(0), radius, -radius)
    sine, cosine = small_sin_cos(angular.view(I32).astype(type) * (math.pi / 2**33))
    across = (radius + radius) * sine
    return fma(-across, sine, radius), across * cosine


@dataclass(frozen=True)
class Noise:
    """One path's random numbers. `seed` and `path` have 64 bits; `stream` and a draw's number have 32."""

    seed: Value
    stream: Value
    path: Value

    def words(self, draw: Value) -> list[Value]:
        # In this order, the products of the first two rounds are uniform or the same for every draw.
        counter = (self.path, self.stream, draw, self.path >> 32)
        return philox(counter, (self.seed, self.seed >> 32))

    def normals(self, draw: Value, type: Type) -> list[Value]:
        """Four standard normals."""
        a, b, c, d = self.words(draw)
        return [*box_muller(a, b, type), *box_muller(c, d, type)]

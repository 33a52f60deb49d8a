"""Elementary functions in float32 and float64, without calls or branches, so that they fill vectors.

Each is within a few units in the last place for every input, and follows C99 at zeros, infinities and NaN.
"""

import math
from decimal import Decimal

import numpy as np

from ocdsl_codegen.series import EXACT, LN2, PI, Series, split
from ocdsl_codegen.values import F32, I32, I64, Operand, Type, Value, clamp, fma, redo, select

_EXP = Series(lambda k: math.factorial(k + 2), -0.35, 0.35, weight=0.35)
_SINH = Series(lambda k: math.factorial(2 * k + 3), 0, 1, weight=1)
_SIN = Series(lambda k: (-1) ** (k + 1) * math.factorial(2 * k + 3), 0, 0.63, weight=0.7)
_COS = Series(lambda k: (-1) ** (k + 1) * math.factorial(2 * k + 2), 0, 0.63, weight=0.9)
_ATAN = Series(lambda k: (-1) ** (k + 1) * (2 * k + 3), 0, 0.172, weight=0.18)
_ATANH = Series(lambda k: 2 * k + 3, 0, 0.0295, weight=0.03)
# `power` multiplies the logarithm's error by up to 745.
_ATANH_TAIL = Series(lambda k: 2 * k + 5, 0, 0.0295, weight=0.65)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def floor(x: Value) -> Value:
    return x.apply("floor")


def ceil(x: Value) -> Value:
    return x.apply("ceil")


def isnan(x: Value) -> Value:
    return x.ne(x)


def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def minimum(a: Value, b: Operand) -> Value:
    """The lesser, or NaN if either is."""
    return select(isnan(a.like(b)), b, select(a > b, b, a))


def maximum(a: Value, b: Operand) -> Value:
    return select(isnan(a.like(b)), b, select(a < b, b, a))


def mod(x: Value, y: Operand) -> Value:
    """The exact remainder, with the sign of `y`."""
    y = x.like(y)
    size, unit = abs(x), abs(y)
    quotient = floor(size / unit)
    rest = select(size < unit, size, fma(-quotient, unit, size))
    rest = select(rest < 0, rest + unit, rest)
    inexact = (quotient >= 2.0 ** _mantissa(x.type)) & (size < math.inf)
    rest = _times_sign(redo(inexact, "fmod", (size, unit), rest), x)
    return select(rest.eq(0), _times_sign(x.like(0), y), select((rest < 0) ^ (y < 0), rest + y, rest))


def exp(x: Value) -> Value:
    n, excess = _exp_parts(x)
    return _scale(1 + excess, n)


def sinh(x: Value) -> Value:
    half, square = _half_exp(abs(x)), x * x
    return _times_sign(select(square < 1, abs(fma(x * square, _SINH(square), x)), half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    n, excess = _exp_parts(2 * minimum(abs(x), 20))
    power = _two_to(n, x.type)
    expm1 = fma(power, excess, power - 1)
    return _times_sign(expm1 / (expm1 + 2), x)


def log(x: Value) -> Value:
    return _log_limits(x, _log(*_log_parts(x)))


def log_of_normal(x: Value) -> Value:
    """`log`, for a number that is known to be positive, finite and not subnormal."""
    return _log(*_normal_log_parts(x))


def power(x: Value, y: Operand) -> Value:
    y = x.like(y)
    high, low = _long_log(abs(x))
    high = _log_limits(abs(x), high)
    exponent, rest = _exact_product(y, high)
    n, excess = _exp_parts(exponent, select(abs(exponent) < 1000, fma(y, low, rest), 0))
    size = select(y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf)), 1, _scale(1 + excess, n))
    whole = floor(y).eq(y)
    odd = whole & floor(y * 0.5).ne(y * 0.5)
    return select((x < 0) & (x > -math.inf) & ~whole, math.nan, select(odd, _times_sign(size, x), size))


def sin(x: Value) -> Value:
    quadrant, sine, cosine = _quarter_turns(x)
    result = _flip(select((quadrant & 1).eq(0), sine, cosine), quadrant)
    return redo(_is_huge(x), "sin", (x,), select(x.eq(0), x, result))


def cos(x: Value) -> Value:
    quadrant, sine, cosine = _quarter_turns(x)
    return redo(_is_huge(x), "cos", (x,), _flip(select((quadrant & 1).eq(0), cosine, sine), quadrant + 1))


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def small_sin_cos(r: Value) -> tuple[Value, Value]:
    """The sine and cosine of an angle of at most π/4."""
    square = r * r
    return fma(r * square, _SIN(square), r), fma(square, _COS(square), 1)


def atan2(y: Value, x: Operand) -> Value:
    x = y.like(x)
    steep = abs(y) > abs(x)
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    # Beyond π/8 the angle is measured from the diagonal; a quarter of each side keeps their sum finite.
    diagonal = small * (1 + math.sqrt(2)) > large
    shrink = select(large > 1, y.like(0.25), 1)
    a, b = small * shrink, large * shrink
    ratio = select(diagonal, a - b, small) / select(diagonal, a + b, large)
    ratio = select(small.eq(large), 0, ratio)
    diagonal |= small.eq(large) & (large > 0)
    angle = fma(ratio * (ratio * ratio), _ATAN(ratio * ratio), ratio)
    angle = select(diagonal, angle + math.pi / 4, angle)
    angle = select(steep, math.pi / 2 - angle, angle)
    return _times_sign(select(_bits(x) < 0, math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, 1)


def asin(x: Value) -> Value:
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Value) -> Value:
    return atan2(sqrt(fma(-x, x, 1)), x)


def _mantissa(type: Type) -> int:
    return int(np.finfo(type).nmant)


def _bits(x: Value) -> Value:
    return x.view(I32 if x.type == F32 else I64)


def _sign_bit(type: Type) -> int:
    return -1 << (8 * type.itemsize - 1)


def _times_sign(x: Value, source: Value) -> Value:
    return (_bits(x) ^ (_bits(source) & _sign_bit(x.type))).view(x.type)


def _flip(x: Value, quadrant: Value) -> Value:
    """`x`, negated in the third and fourth quadrants."""
    return _times_sign(x, (quadrant << (8 * x.type.itemsize - 2)).view(x.type))


def _rounding_shift(x: Value) -> Value:
    """Adding this leaves a float no fraction, and the nearest integer in its low bits."""
    return x.like(1.5 * 2.0 ** _mantissa(x.type))


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The integer nearest to x*factor, as a float and as an integer."""
    shift = _rounding_shift(x)
    shifted = fma(x, factor, shift)
    return shifted - shift, _bits(shifted) - _bits(shift)


def _less_multiple(x: Value, n: Value, unit: Decimal, parts: int) -> Value:
    """x - n*unit, by Cody and Waite's method."""
    for part in split(unit, x.type, parts):
        x = fma(n, -part, x)
    return x


def _is_huge(x: Value) -> Value:
    """Beyond this, three floats hold too little of π."""
    return abs(x) > (2.0**17 if x.type == F32 else 2.0**40)


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    n, quadrant = _nearest(x, 2 / math.pi)
    return quadrant, *small_sin_cos(_less_multiple(x, n, EXACT.divide(PI, 2), 3))


def _exp_parts(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """The integer n and the small p for which exp(x + correction) = 2^n (1 + p)."""
    reach = 110 if x.type == F32 else 750
    x = clamp(x, -reach, reach)
    multiple, n = _nearest(x, 1 / math.log(2))
    r = _less_multiple(x, multiple, LN2, 2)
    if correction is not None:
        r += correction
    return n, fma(r * r, _EXP(r), r)


def _half_exp(x: Value) -> Value:
    n, excess = _exp_parts(x)
    return _scale(1 + excess, n - 1)


def _two_to(n: Value, type: Type) -> Value:
    return ((n + (np.finfo(type).maxexp - 1)) << _mantissa(type)).view(type)


def _scale(x: Value, n: Value) -> Value:
    """x * 2^n, in two steps so that it overflows and underflows as the exact product does."""
    half = n >> 1
    return x * _two_to(half, x.type) * _two_to(n - half, x.type)


def _normal_log_parts(x: Value) -> tuple[Value, Value]:
    """The whole number n and the f for which x = 2^n (1 + f), with 1 + f between √½ and √2."""
    bits, shift = _bits(x), _rounding_shift(x)
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> _mantissa(x.type)
    return (n + _bits(shift)).view(x.type) - shift, (bits - (n << _mantissa(x.type))).view(x.type) - 1


def _log_parts(x: Value) -> tuple[Value, Value]:
    subnormal = x < float(np.finfo(x.type).tiny)
    n, f = _normal_log_parts(select(subnormal, x * 2.0**60, x))
    return select(subnormal, n - 60, n), f


def _log(n: Value, f: Value) -> Value:
    # log(1 + f) = 2 atanh(s), and 2s = f - s f keeps the division's rounding out of the leading term.
    s = f / (2 + f)
    return fma(n, math.log(2), fma(s, fma((s + s) * s, _ATANH(s * s), -f), f))


def _log_limits(x: Value, ordinary: Value) -> Value:
    ordinary = select(x < math.inf, ordinary, x)
    return select(x > 0, ordinary, select(x.eq(0), x.like(-math.inf), math.nan))


def _exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded product and its error. Written as an fma, no target fuses it with a later sum."""
    product = fma(a, b, -0.0)
    return product, fma(a, b, -product)


def _exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    total = large + small
    return total, small - (total - large)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as the sum of two floats: n log 2 + 2s + 2s³/3 + 2s⁵(…), the first three terms held exactly."""
    n, f = _log_parts(x)
    divisor, divisor_low = _exact_sum(x.like(2), f)
    s = f / divisor
    s_low = (fma(-s, divisor, f) - s * divisor_low) * (0.5 - 0.5 * s)
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    ratio, ratio_low = split(EXACT.divide(2, 3), x.type, 2)
    cubic, cubic_low = _exact_product(cube, ratio)
    ln2, ln2_low = split(LN2, x.type, 2)
    whole, whole_low = _exact_product(n, ln2)
    high, first_low = _exact_sum(whole, s + s)
    high, second_low = _exact_sum(high, cubic)
    low = cubic_low + cube * ratio_low + (cube_low + square_low * s) * ratio + 2 * s_low * (1 + square)
    low += whole_low + n * ln2_low + first_low + second_low
    return _exact_sum(high, fma(2 * cube * square, _ATANH_TAIL(square), low))

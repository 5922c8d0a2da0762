"""What generated Triton code calls. It keeps to `triton.language`, which every target and the interpreter have."""

# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
# Triton reads annotations as types of its own, so only its constexpr marks can stand here.

import triton
import triton.language as tl

from dmmc.runtime.support import PHILOX_ROUNDS

_PHILOX_ROUNDS = tl.constexpr(PHILOX_ROUNDS)


@triton.jit
def wide(number: tl.constexpr):
    return tl.full([], number, tl.float64)


@triton.jit
def per_row(value, rows):
    """The interpreter mistypes a comparison of scalars that is broadcast later, so broadcast before comparing."""
    return tl.broadcast_to(value, rows.shape)


@triton.jit
def some(flags):
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _exp_tail(x):
    """eˣ − 1 − x by its series, for |x| < ¼."""
    terms: tl.constexpr = 13 if x.dtype == tl.float64 else 7
    series = tl.zeros_like(x) + 1
    for order in tl.static_range(terms, 2, -1):
        series = 1 + series * x * tl.full([], 1 / order, x.dtype)
    return 0.5 * x * x * series


@triton.jit
def expm1(x):
    return tl.where(tl.abs(x) < 0.25, x + _exp_tail(x), tl.exp(x) - 1)


@triton.jit
def expm1mx(x):
    return tl.where(tl.abs(x) < 0.25, _exp_tail(x), tl.exp(x) - 1 - x)


@triton.jit
def log1p(x):
    # Adding back what the sum rounded away restores the digits of a small x.
    total = 1 + x
    return tl.log(total) + tl.where(tl.abs(x) < 0.5, (x - (total - 1)) / total, 0.0)


@triton.jit
def sinpi(x):
    angle = x * tl.full([], 3.141592653589793, x.dtype)
    terms: tl.constexpr = 10 if x.dtype == tl.float64 else 5
    series = tl.zeros_like(x) + 1
    for k in tl.static_range(terms, 0, -1):
        series = 1 - series * angle * angle * tl.full([], 1 / (2 * k * (2 * k + 1)), x.dtype)
    return series * angle


@triton.jit
def polynomial(coefficients_ptr, start, x, terms: tl.constexpr):
    result = tl.zeros_like(x)
    for k in range(terms):
        result = result * x + tl.load(coefficients_ptr + start + k)
    return result


@triton.jit
def sample_of(start, lane, sites, samples, ALIGNED: tl.constexpr):
    """Each row's sample. A tile that is `ALIGNED` lies within one, so its coefficients are scalars."""
    first = start // sites
    if ALIGNED:
        sample = first
    else:
        further = ((start - first * sites).to(tl.int32) + lane) // sites
        sample = tl.minimum(first + further, samples - 1)
    return sample


@triton.jit
def store(address, value, mask):
    value = tl.cast(value, tl.float32) if address.dtype.element_ty.primitive_bitwidth == 16 else value
    tl.store(address, tl.cast(value, address.dtype.element_ty), mask=mask)


@triton.jit
def report(faults_ptr, failed):
    tl.store(faults_ptr + tl.zeros(failed.shape, tl.int32), 1, mask=failed)


@triton.jit
def record_sum(sums, block, terms):
    slot = tl.arange(0, sums.shape[1])[None, :]
    return tl.where(slot == block, tl.sum(terms, 1, keep_dims=True).to(tl.float64), sums)


@triton.jit
def search(weights, fraction):
    """Per row, the slot where the running sum passes `fraction` of the total, and how far into it."""
    slot = tl.arange(0, weights.shape[1])[None, :]
    total = tl.sum(weights, 1, keep_dims=True)
    excess = fraction * total - (tl.cumsum(weights, 1) - weights)
    # The last positive slot that starts before the threshold; rounding must not exclude the first.
    first = tl.min(tl.where(weights > 0, slot, weights.shape[1]), 1, keep_dims=True)
    found = tl.max(tl.where((weights > 0) & (excess >= 0), slot, first), 1, keep_dims=True)
    share = tl.sum(tl.where(slot == found, excess, 0.0), 1, keep_dims=True)
    size = tl.sum(tl.where(slot == found, weights, 0.0), 1, keep_dims=True)
    return tl.where((total > 0) & (total < float("inf")), found, -1), share / size


@triton.jit
def _philox(seed, stream, index):
    low = index.to(tl.uint32)
    zero = tl.zeros_like(low)
    return tl.philox(seed, low, (index >> 32).to(tl.uint32), zero + tl.cast(stream, tl.uint32), zero, _PHILOX_ROUNDS)


@triton.jit
def normal_pair(first, second, dtype: tl.constexpr):
    radius = tl.sqrt(-2 * tl.log((first.to(dtype) + 0.5) * tl.full([], 2.0**-32, dtype)))
    # Splitting off the quarter turns leaves an angle small enough for a short series.
    quarter = (second + (1 << 29)) >> 30
    turn = (second - (quarter << 30)).to(tl.int32, bitcast=True).to(dtype)
    angle = turn * tl.full([], 6.283185307179586 * 2.0**-32, dtype)
    terms: tl.constexpr = 8 if dtype == tl.float64 else 4
    sine = tl.zeros_like(angle) + 1
    cosine = sine
    for k in tl.static_range(terms, 0, -1):
        sine = 1 - sine * angle * angle * tl.full([], 1 / (2 * k * (2 * k + 1)), dtype)
        cosine = 1 - cosine * angle * angle * tl.full([], 1 / (2 * k * (2 * k - 1)), dtype)
    sine = sine * angle
    odd = (quarter & 1) == 1
    radius = tl.where((quarter & 2) == 2, -radius, radius)
    return radius * tl.where(odd, -sine, cosine), radius * tl.where(odd, cosine, sine)


@triton.jit
def normal(seed, stream, start, ROWS: tl.constexpr, dtype: tl.constexpr):
    w0, w1, w2, w3 = _philox(seed, stream, start // 4 + tl.arange(0, ROWS // 4))
    n0, n1 = normal_pair(w0, w1, dtype)
    n2, n3 = normal_pair(w2, w3, dtype)
    return tl.interleave(tl.interleave(n0, n2), tl.interleave(n1, n3))


@triton.jit
def uniform(seed, stream, row):
    w0, w1, w2, w3 = _philox(seed, stream, row >> 1)
    odd = (row & 1) == 1
    bits = (tl.where(odd, w2, w0).to(tl.int64) << 21) | (tl.where(odd, w3, w1) >> 11).to(tl.int64)
    return bits.to(tl.float64) * wide(2.0**-53)

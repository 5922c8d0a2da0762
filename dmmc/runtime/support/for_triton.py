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
def _storable(value, dtype: tl.constexpr):
    value = tl.cast(value, tl.float32) if dtype.primitive_bitwidth == 16 else value
    return tl.cast(value, dtype)


@triton.jit
def store(address, value, mask):
    tl.store(address, _storable(value, address.dtype.element_ty), mask=mask)


@triton.jit
def load_pairs(values_ptr, start, rows, ROWS: tl.constexpr):
    entry = 2 * start + tl.arange(0, 2 * ROWS)
    values = tl.load(values_ptr + entry, mask=entry < 2 * tl.cast(rows, tl.int64), other=0)
    return tl.split(tl.reshape(values, [ROWS, 2]))


@triton.jit
def store_pairs(values_ptr, start, rows, ROWS: tl.constexpr, first, second):
    entry = 2 * start + tl.arange(0, 2 * ROWS)
    first = tl.broadcast_to(_storable(first, values_ptr.dtype.element_ty), [ROWS])
    second = tl.broadcast_to(_storable(second, values_ptr.dtype.element_ty), [ROWS])
    tl.store(values_ptr + entry, tl.interleave(first, second), mask=entry < 2 * tl.cast(rows, tl.int64))


@triton.jit
def within(column, columns: tl.constexpr, whole: tl.constexpr):
    return tl.full(column.shape, 1, tl.int1) if whole else (column >= 0) & (column < columns)


@triton.jit
def load_columns(first, mask, whole: tl.constexpr):
    """A mask that may change within a vector makes every load a scalar one, so a `whole` block goes without."""
    address = first + tl.arange(0, mask.shape[1])[None, :]
    return tl.load(address) if whole else tl.load(address, mask=mask, other=0)


@triton.jit
def store_columns(first, value, mask, whole: tl.constexpr):
    address = first + tl.arange(0, mask.shape[1])[None, :]
    store(address, value, None if whole else mask)


@triton.jit
def claim(faults_ptr, flag_ptr, ticket, rule, row):
    """Whether this is the first failure that the host has not yet seen. If so, it goes on record."""
    number = tl.cast(ticket, tl.int64)
    is_first = tl.atomic_cas(faults_ptr, tl.full([], 0, tl.int64), number) == 0
    if is_first:
        tl.store(faults_ptr + 1, rule.to(tl.int64))
        tl.store(faults_ptr + 2, row)
        tl.store(flag_ptr, number)
    return is_first


@triton.jit
def quote(words_ptr, values_ptr, count: tl.constexpr):
    for k in tl.static_range(count):
        value = tl.load(values_ptr + k)
        value = value.to(tl.float32) if value.dtype.primitive_bitwidth == 16 else value
        tl.store(words_ptr + k, value.to(tl.float64).to(tl.int64, bitcast=True))


@triton.jit
def rescale(values_ptr, factor_ptr, count, BLOCK: tl.constexpr):
    """Multiplies in place. A factor of 1, which is the usual one, leaves the memory untouched."""
    factor = tl.load(factor_ptr)
    if factor != 1:
        start = tl.program_id(0).to(tl.int64) * BLOCK
        while start < count:
            place = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            values = tl.load(values_ptr + place, mask=place < count)
            store(values_ptr + place, values.to(factor.dtype) * factor, place < count)
            start += tl.num_programs(0) * BLOCK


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

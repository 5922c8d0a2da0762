"""What generated code calls, one library per back end.

All three draw the same random numbers, from Philox 4×32-7 keyed by the seed. The counter is
(index low, index high, stream, 0). Four rows share a counter for normals, by Box–Muller on the word pairs
(0, 1) and (2, 3); two rows share one for uniforms, of which each takes 53 bits from a pair of words.
"""

PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
PHILOX_ROUNDS = 7  # the count at which its authors found it to pass all of BigCrush

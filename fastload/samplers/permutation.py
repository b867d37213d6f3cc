"""Random numbers and permutations that can be evaluated at any index without computing the others.

They use only integer arithmetic, so results are identical on every machine and numpy release.
"""

import hashlib

import numpy as np

_FEISTEL_ROUNDS = 8


def derive_seed(*parts: object) -> int:
    """Derives a 63-bit seed from integers and strings."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _compute_splitmix64(values: np.ndarray, seed: int) -> np.ndarray:
    """Returns the SplitMix64 generator's output at each index in `values`."""
    mixed: np.ndarray = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_to_unit_interval(values: np.ndarray, seed: int) -> np.ndarray:
    """Hashes each value to a number in [0, 1)."""
    return np.asarray((_compute_splitmix64(values, seed) >> np.uint64(11)) * 2.0**-53)


def permute_indices(indices: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Evaluates a random permutation of `range(count)` at `indices` with a cycle-walking Feistel network."""
    bits = np.uint64(max(2, (count.bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    seeds = [derive_seed(seed, round_index) for round_index in range(_FEISTEL_ROUNDS)]
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while pending.size:
        left, right = values[pending] >> bits, values[pending] & mask
        for round_seed in seeds:
            left, right = right, (left + _compute_splitmix64(right, round_seed)) & mask
        values[pending] = left << bits | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)

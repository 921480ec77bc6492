"""SplitMix64 random numbers for kernels. Passing a NumPy generator to a kernel costs more than a draw."""

import numpy as np

from banditlib.jit import kernel

INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # this and the constants of `generate_bits` are the published ones


def make_rng_state(seed: int) -> np.ndarray:
    """Return the generator's state: an array of one int64, which torch can save."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)


@kernel(inline="always")
def generate_bits(key: int, counter: int) -> np.uint64:
    """Return the 64 random bits at index `counter` of the sequence that starts from `key`."""
    bits = np.uint64(key) + np.uint64(counter) * INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel(inline="always")
def sample_uniform(rng_state: np.ndarray) -> float:
    """Advance `rng_state`, and return a number in the open interval (0, 1)."""
    rng_state[0] += np.int64(INCREMENT)
    return (np.int64(generate_bits(rng_state[0], 0) >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel(inline="always")
def sample_exponential(rng_state: np.ndarray) -> float:
    return -np.log(sample_uniform(rng_state))

"""The distributions of `Perturbation`, for FPL's kernels.

Each is defined by its cumulative reversed hazard h(z) = -log P(ρ ≤ z), "hazard" below. A perturbation is
h⁻¹(E) for a standard exponential E, and it exceeds z exactly when E < h(z).
"""

from functools import cache

import numpy as np

from banditlib.jit import kernel

Distribution = tuple[int, float]  # the family, and the Fréchet shape
FRECHET, EXPONENTIAL, GUMBEL = range(3)
# Puts all but e^-54 of Gumbel's mass above 0, like the other families'. A shift changes no selection.
GUMBEL_SHIFT = 4.0

# The survival function P(ρ > z) is tabulated at the floats from 2^-56 to 2^200 with a 7-bit mantissa.
DROPPED_BITS = 45
FIRST_ENTRY = (1023 - 56) << 7
ENTRY_COUNT = 256 << 7


@kernel(inline="always")
def compute_hazard(z: float, distribution: Distribution) -> float:
    family, shape = distribution
    if z <= 0:
        return np.inf
    if family == FRECHET:
        return z**-shape
    return -np.log1p(-np.exp(-z)) if family == EXPONENTIAL else np.exp(GUMBEL_SHIFT - z)


@kernel(inline="always")
def invert_hazard(hazard: float, distribution: Distribution) -> float:
    family, shape = distribution
    if family == FRECHET:
        return hazard ** (-1 / shape)
    return -np.log(-np.expm1(-hazard)) if family == EXPONENTIAL else GUMBEL_SHIFT - np.log(hazard)


@cache
def make_survival_table(distribution: Distribution) -> np.ndarray:
    """Tabulate P(ρ > z) for `interpolate_survival`."""
    points = ((np.arange(ENTRY_COUNT + 1) + FIRST_ENTRY) << DROPPED_BITS).view(np.float64)
    return _compute_survival(points, distribution)


@kernel()
def _compute_survival(points: np.ndarray, distribution: Distribution) -> np.ndarray:
    return np.array([-np.expm1(-compute_hazard(z, distribution)) for z in points])


@kernel(inline="always")
def interpolate_survival(z: float, table: np.ndarray) -> float:
    """Return P(ρ > z) by linear interpolation, at a tenth of the cost of computing it."""
    bits = np.float64(min(max(z, 2.0**-56), 2.0**199)).view(np.int64)
    entry = np.uint64((bits >> DROPPED_BITS) - FIRST_ENTRY)
    fraction = (bits & ((1 << DROPPED_BITS) - 1)) * 2.0**-DROPPED_BITS
    return table[entry] + fraction * (table[entry + np.uint64(1)] - table[entry])

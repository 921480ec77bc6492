"""The perturbations ρ that FPL adds to its weights."""

from dataclasses import dataclass

import numpy as np
import torch

from banditlib.errors import InputError, require_between

FAMILIES = ("frechet", "exponential", "gumbel")  # in the order of the constants in `perturbation_kernels`


@dataclass(frozen=True)
class Perturbation:
    """The distribution of FPL's perturbations, with scale 1.

    Parameters
    ----------
    family : {"frechet", "exponential", "gumbel"}, default "frechet"
    shape : float, default 0.45
        The Fréchet shape α, from 0.15 to 10. A smaller one gives a heavier tail.

    Raises
    ------
    InputError
        If `family` is unknown or `shape` is out of range.

    Examples
    --------
    >>> Perturbation("frechet", 2).compute_selection_threshold(1000, 10)
    10.0
    """

    family: str = "frechet"
    shape: float = 0.45

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise InputError(f"perturbation must be one of {', '.join(FAMILIES)}, got {self.family!r}")
        require_between("shape", self.shape, 0.15, 10)  # the range that the survival table covers

    def transform_exponentials(self, exponentials: torch.Tensor) -> torch.Tensor:
        """Transform standard exponentials E into perturbations, in place: E^(-1/α), E or -log E."""
        if self.family == "frechet":
            return exponentials.pow_(-1 / self.shape)
        return exponentials.log_().neg_() if self.family == "gumbel" else exponentials

    def compute_selection_threshold(self, arm_count: int, batch_size: int) -> float:
        """Return the selection threshold c₀: about the `batch_size`-th largest of `arm_count` perturbations.

        An arm whose score exceeds the others' by c₀ is selected in nearly every round.
        """
        ratio = arm_count / batch_size
        return ratio ** (1 / self.shape) if self.family == "frechet" else float(np.log1p(ratio))

"""Reward-guided Follow the Perturbed Leader with geometric resampling (Algorithm 1 of the paper)."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from banditlib.bandits.interface import Bandit, Draw
from banditlib.bandits.perturbations import Perturbation
from banditlib.errors import require_between, require_count

PAPER_PERTURBATION = Perturbation("frechet", 0.45)
CHUNK_SIZE = 1 << 21  # perturbations in memory at a time: 16 MiB


class FPLBase(Bandit):
    """The parameters and the initialisation that `FPL` and `ReferenceFPL` share."""

    def __init__(
        self,
        arm_count: int,
        batch_size: int = 1,
        *,
        eta: float,
        max_resamples: int,
        beta: float = 1.0,
        perturbation: Perturbation = PAPER_PERTURBATION,
        seed: int = 0,
        weights: np.ndarray | None = None,
    ) -> None:
        super().__init__(arm_count, batch_size)
        self.eta = require_between("eta", eta, 0, 1e100)
        self.beta = require_between("beta", beta, 1e-100)
        self.max_resamples = require_count("max_resamples", max_resamples)
        self.perturbation = perturbation
        self._initialize_state(seed)
        if weights is not None:
            self.update(Draw(np.arange(arm_count), np.ones(arm_count)), weights)

    @abstractmethod
    def _initialize_state(self, seed: int) -> None:
        """Create the random generator and any other state that `draw` needs."""


class ReferenceFPL(FPLBase):
    """The reference implementation of FPL, in batched torch on any device, at O(M d) per round.

    It selects the m arms with the highest η w_i + β ρ_i, and adds min(M, σ_i) r_i to their weights. σ_i is
    the number of resampling steps until arm i is selected again, so its mean is 1 / P(i is selected).

    Parameters
    ----------
    arm_count : int
        The number of arms d.
    batch_size : int, default 1
        The number of arms m selected in each round.
    eta : float
        The step size η, at least 0.
    max_resamples : int
        The truncation level M.
    beta : float, default 1
        The scale β of the perturbations.
    perturbation : Perturbation, default Fréchet with shape 0.45
        The distribution of ρ.
    seed : int, default 0
    weights : ndarray of float, shape (arm_count,), optional
        The initial weights w; by default zeros.
    device : str, default "cpu"
        The torch device. On "mps" the computation is in float32, otherwise in float64.

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> bandit = ReferenceFPL(4, eta=1, max_resamples=8, weights=np.array([0, 0, 1e30, 0]))
    >>> bandit.draw()
    Draw(arms=array([2]), importance=array([1.]))
    """

    def __init__(
        self,
        arm_count: int,
        batch_size: int = 1,
        *,
        eta: float,
        max_resamples: int,
        beta: float = 1.0,
        perturbation: Perturbation = PAPER_PERTURBATION,
        seed: int = 0,
        weights: np.ndarray | None = None,
        device: str = "cpu",
    ) -> None:
        self.device = device
        self.dtype = torch.float32 if torch.device(device).type == "mps" else torch.float64
        super().__init__(
            arm_count,
            batch_size,
            eta=eta,
            max_resamples=max_resamples,
            beta=beta,
            perturbation=perturbation,
            seed=seed,
            weights=weights,
        )

    def _initialize_state(self, seed: int) -> None:
        self._generator = torch.Generator(self.device).manual_seed(seed)

    def sample_top_m(self, round_count: int) -> Iterator[torch.Tensor]:
        """Yield the selected arms of `round_count` independent rounds, in chunks of shape (rounds, m)."""
        # Subtract the m-th largest weight, or large tied weights would absorb the perturbations in rounding.
        offset = np.partition(self.weights, -self.batch_size)[-self.batch_size]
        scores = torch.from_numpy((self.weights - offset) * (self.eta / self.beta)).to(self.dtype)
        scores, rounds_per_chunk = scores.to(self.device), max(1, CHUNK_SIZE // self.arm_count)
        for start in range(0, round_count, rounds_per_chunk):
            uniforms = scores.new_empty(min(rounds_per_chunk, round_count - start), self.arm_count)
            uniforms.uniform_(generator=self._generator)
            rho = self.perturbation.transform_exponentials(uniforms.log_().neg_())
            yield rho.add_(scores).topk(self.batch_size, sorted=False).indices

    def draw(self) -> Draw:
        arms = next(self.sample_top_m(1))[0].cpu().numpy()
        return Draw(arms, self.resample(arms))

    def resample(self, arms: np.ndarray) -> np.ndarray:
        """Return one sample of min(M, σ), as float64, for each index in `arms`, selected or not."""
        sigma = torch.full((self.arm_count,), self.max_resamples, dtype=self.dtype, device=self.device)
        first_step = 1
        for selected in self.sample_top_m(self.max_resamples):
            steps = torch.arange(first_step, first_step + len(selected), device=self.device).to(self.dtype)
            sigma.scatter_reduce_(0, selected.flatten(), steps.repeat_interleave(self.batch_size), "amin")
            first_step += len(selected)
            if (sigma[arms] < self.max_resamples).all():
                break
        return sigma.cpu().numpy()[arms].astype(np.float64)

    def update_weights(self, arms: np.ndarray, weighted_rewards: np.ndarray) -> None:
        np.add.at(self.weights, arms, weighted_rewards)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "generator": self._generator.get_state().numpy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights[:] = state["weights"]
        self._generator.set_state(torch.tensor(state["generator"]))

"""Follow the Perturbed Leader as a batch sampler."""

import math
from typing import Any

from banditlib.bandits import FPL, Perturbation, ReferenceFPL
from banditlib.errors import InputError, require_between
from banditlib.samplers.bandit import TYPICAL_REWARD, BanditSampler
from banditlib.samplers.rewards import Reward

FLAGGED_RARITY = 8  # when the wait ends, a flagged example becomes about this many times rarer


class FPLSampler(BanditSampler):
    """Draws batches by Follow the Perturbed Leader with geometric resampling (the paper's Algorithm 1).

    Without a `pressure`, an `eta` or a `reward` it waits for label noise, as `Exp3Sampler` does.

    Parameters
    ----------
    size, batch_size, epochs, steps, seed, reward, delay
        As for `Sampler`.
    pressure : float, optional
        The normalised step size η r̄ T / c₀: what a typical example gains over the run, in units of the score
        c₀ that enters a batch at the start. Default 10, times (epochs / 40)³ in runs of under 40 epochs.
    eta, warmup, typical_reward, discount
        As for `Exp3Sampler`.
    cap : float, default 1.28
        The truncation level M of resampling, in units of size / batch_size.
    perturbation : {"frechet", "exponential", "gumbel"}, default "frechet"
        The perturbation's distribution.
    shape : float, default 2.22
        The Fréchet shape α.
    beta : float, default 1
        The perturbation's scale β.
    max_resamples : int, optional
        M itself, which overrides `cap`.
    core : {"fast", "torch"}, default "fast"
        The numba implementation, or the reference implementation on `device`.
    device : str, default "cpu"
        Where the reference implementation runs.

    Raises
    ------
    InputError
        If an argument is out of range, or both `pressure` and `eta` are given.

    Examples
    --------
    >>> import torch, banditlib as bl
    >>> sampler = bl.FPLSampler(100, 10, epochs=20, pressure=10, reward=lambda i, *_: 0.02 * (i < 50))
    >>> for epoch in range(20):
    ...     for indices in sampler:
    ...         loss = sampler.loss(indices, torch.zeros(10, 2), [0] * 10)
    >>> bool(sampler.draws[:50].sum() > 3 * sampler.draws[50:].sum())
    True
    """

    def __init__(
        self,
        size: int,
        batch_size: int = 128,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        reward: Reward | None = None,
        delay: int = 0,
        pressure: float | None = None,
        eta: float | None = None,
        warmup: float = 0.0,
        typical_reward: float | None = TYPICAL_REWARD,
        discount: float = 1.0,
        cap: float = 1.28,
        perturbation: str = "frechet",
        shape: float = 2.22,
        beta: float = 1.0,
        max_resamples: int | None = None,
        core: str = "fast",
        device: str = "cpu",
    ) -> None:
        super().__init__(size, batch_size, epochs=epochs, steps=steps, seed=seed, reward=reward, delay=delay)
        self._configure(reward, pressure, eta, warmup, typical_reward, discount)
        if core not in ("fast", "torch") or (core == "fast" and device != "cpu"):
            raise InputError(
                "core must be 'fast', which runs on the CPU whatever the model's device, or 'torch'"
            )
        distribution = Perturbation(perturbation, shape)
        if max_resamples is None:
            max_resamples = math.ceil(require_between("cap", cap, 1e-9) * self.size / self.batch_size)
        unit = require_between("beta", beta, 1e-100) * distribution.compute_selection_threshold(
            self.size, self.batch_size
        )
        self.initial_weight_offset = beta * distribution.compute_selection_threshold(
            FLAGGED_RARITY * self.size, self.batch_size
        )
        eta = self._compute_step_size(10 * min(self.steps / len(self) / 40, 1) ** 3, unit)
        options: dict[str, Any] = {"eta": eta, "beta": beta, "perturbation": distribution, "seed": self.seed}
        options["max_resamples"] = max_resamples
        if core == "fast":
            self.bandit = FPL(self.size, self.batch_size, **options)
        else:
            self.bandit = ReferenceFPL(self.size, self.batch_size, device=device, **options)

    def _describe(self) -> str:
        return f"{super()._describe()} on {type(self.bandit).__name__}"

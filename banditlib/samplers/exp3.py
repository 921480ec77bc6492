"""Exp3 as a batch sampler."""

from banditlib.bandits import Exp3
from banditlib.errors import InputError, require_between
from banditlib.samplers.bandit import TYPICAL_REWARD, BanditSampler
from banditlib.samplers.rewards import Reward


class Exp3Sampler(BanditSampler):
    """Draws batches by Exp3 (the paper's Algorithm 2), or by Exp3-IX (Neu, 2015).

    Given a `pressure`, an `eta` or a `reward`, the bandit draws from the first step. Its narrow selection
    costs accuracy unless it prevents memorisation, so otherwise the sampler shuffles until the network starts
    to memorise labels that it has contradicted.

    Parameters
    ----------
    size, batch_size, epochs, steps, seed, reward, delay
        As for `Sampler`.
    pressure : float, optional
        The normalised step size η r̄ T: the log-weight that a typical example gains over the run. Default 10.
    eta : float, optional
        The raw step size η, in place of `pressure`.
    warmup : float, default 0
        The fraction of training in which rewards are ignored.
    typical_reward : float or None, default 0.02
        r̄. None divides the rewards by their running mean magnitude, as the default does for any reward by
        name other than "variance".
    discount : float, default 1
        The factor on the cumulative rewards after each epoch.
    gamma : float, default 0.1
        The fraction of uniform draws. In Exp3-IX, what is added to an inclusion probability before dividing
        by it, in units of batch_size / size.
    variant : {"exp3", "ix"}, default "exp3"
        Exp3-IX has no uniform draws, and lowers the weights by the loss `max_reward` - reward.
    max_reward : float, default 1
        An upper bound on the rewards, for Exp3-IX.

    Raises
    ------
    InputError
        If an argument is out of range, or both `pressure` and `eta` are given.

    Examples
    --------
    >>> import torch, banditlib as bl
    >>> sampler = bl.Exp3Sampler(100, 10, epochs=20, reward=lambda i, *_: i < 50, typical_reward=1)
    >>> for epoch in range(20):
    ...     for indices in sampler:
    ...         loss = sampler.loss(indices, torch.zeros(10, 2), [0] * 10)
    >>> bool(sampler.draws[:50].sum() > 3 * sampler.draws[50:].sum())
    True
    """

    initial_weight_offset = 4.0  # a flagged example is then drawn almost only by exploration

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
        gamma: float = 0.1,
        variant: str = "exp3",
        max_reward: float = 1.0,
    ) -> None:
        super().__init__(size, batch_size, epochs=epochs, steps=steps, seed=seed, reward=reward, delay=delay)
        self._configure(reward, pressure, eta, warmup, typical_reward, discount)
        if variant not in ("exp3", "ix"):
            raise InputError(f"variant must be 'exp3' or 'ix', got {variant!r}")
        exploration = {"gamma": require_between("gamma", gamma, 1e-9, 1)}
        if variant == "ix":
            self.reward_offset = -require_between("max_reward", max_reward, 0)
            exploration = {"gamma": 1e-9, "implicit_exploration": gamma * self.batch_size / self.size}
        eta = self._compute_step_size(default_pressure=10.0, unit=1.0)
        self.bandit = Exp3(self.size, self.batch_size, eta=eta, seed=self.seed, **exploration)

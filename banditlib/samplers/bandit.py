"""What Exp3 and FPL share as samplers: reward scaling, discounting, and waiting for label noise."""

import numpy as np

from banditlib.bandits import Bandit, Draw
from banditlib.errors import InputError, require_between
from banditlib.samplers.base import ShufflingSampler
from banditlib.samplers.rewards import Reward

TYPICAL_REWARD = 0.02  # the variance reward of a convolutional network on CIFAR-10
MIN_CONFIDENT_ERROR = 0.1  # without a pressure, a bandit waits for this much noise; less is less harmful
MIN_MEMORISED = 0.1  # it also waits until this fraction of the flagged labels has a probability over 1/2
REWARD_SCALE = 0.1  # after the wait: the unflagged examples then lead, and more would narrow the selection


class BanditSampler(ShufflingSampler):
    """Lets a bandit choose the examples. `Exp3Sampler` documents the arguments."""

    saved = ("bandit", "mean_reward", "throttle")
    bandit: Bandit
    initial_weight_offset: float  # η times the gain that unflagged examples get when the wait ends
    reward_offset = 0.0

    def _configure(
        self,
        reward: Reward | None,
        pressure: float | None,
        eta: float | None,
        warmup: float,
        typical_reward: float | None,
        discount: float,
    ) -> None:
        if pressure is not None and eta is not None:
            raise InputError(f"give pressure or eta, not both; got pressure={pressure} and eta={eta}")
        self.pressure = None if pressure is None else require_between("pressure", pressure, 0, 1e6)
        self.eta, self.warmup = eta, require_between("warmup", warmup, 0, 1)
        self.discount = require_between("discount", discount, 0, 1)
        if isinstance(reward, str) and reward != "variance" and typical_reward == TYPICAL_REWARD:
            typical_reward = None
        self.is_rescaled = typical_reward is None and eta is None  # a raw η applies to raw rewards
        self.typical_reward = (
            1.0 if typical_reward is None else require_between("typical_reward", typical_reward, 1e-30)
        )
        self.mean_reward = 0.0
        is_deferred = pressure is None and eta is None and reward is None
        self.throttle = 0.0 if is_deferred else 1.0  # the factor on rewards; at 0 the sampler shuffles

    def _compute_step_size(self, default_pressure: float, unit: float) -> float:
        """η = pressure · unit / (r̄ T), unless it was given."""
        pressure = default_pressure if self.pressure is None else self.pressure
        return pressure * unit / (self.typical_reward * self.steps) if self.eta is None else self.eta

    @property
    def weights(self) -> np.ndarray:
        return self.bandit.weights.copy()

    def draw(self) -> Draw:
        return self.bandit.draw() if self.throttle else super().draw()

    def learn(self, indices: np.ndarray, rewards: np.ndarray, importance: np.ndarray) -> None:
        scale = self.throttle
        if self.is_rescaled and len(rewards):
            # A moving average over about an epoch. The batch's own mean bounds it while it is still near 0.
            mean = float(np.abs(rewards).sum()) / len(rewards)
            self.mean_reward += len(rewards) / self.size * (mean - self.mean_reward)
            scale /= max(self.mean_reward, mean / 2, 1e-12)
        if scale and self.progress >= self.warmup:
            self.bandit.update_weights(indices, scale * (rewards + self.reward_offset) * importance)

    def end_epoch(self) -> None:
        super().end_epoch()
        if self.discount < 1:
            self.bandit.discount(self.discount)
        if self.throttle or self.progress < self.warmup:
            return
        if self.statistics.shows_label_noise(MIN_CONFIDENT_ERROR):
            flagged = self._score_labels(assume_noise=True).flagged
            if (
                np.sum(self.statistics.get_last_probabilities()[flagged] > 0.5)
                > MIN_MEMORISED * flagged.sum()
            ):
                self.throttle = REWARD_SCALE
                self.bandit.update_weights(
                    np.arange(self.size), ~flagged * (self.initial_weight_offset / self.bandit.eta)
                )

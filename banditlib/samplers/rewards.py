"""The rewards that a sampler can take by name. Those defined here have the signature of a custom reward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from banditlib.errors import InputError

RewardFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]  # of indices, logits and labels
Reward = str | RewardFunction


def compute_margin(indices: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The label's logit minus the largest other logit. Its mean over the draws is the AUM."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def compute_loss(indices: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The cross-entropy, which favours hard examples."""
    return F.cross_entropy(logits, labels, reduction="none")


def compute_entropy(indices: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The entropy of the prediction, in nats."""
    return torch.special.entr(logits.softmax(1)).sum(1)


KERNEL_REWARDS = ("variance", "agreement")
FUNCTION_REWARDS = {"margin": compute_margin, "loss": compute_loss, "entropy": compute_entropy}


def resolve_reward(reward: Reward) -> RewardFunction | None:
    """The function that computes `reward`, or None if `kernels.record_batch` computes it."""
    if callable(reward):
        return reward
    if reward not in (names := [*KERNEL_REWARDS, *FUNCTION_REWARDS]):
        raise InputError(f"reward must be a function or one of {', '.join(names)}, got {reward!r}")
    return FUNCTION_REWARDS.get(reward)

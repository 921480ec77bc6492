"""Validating a training step's indices, logits and labels, and copying them to NumPy."""

from typing import Any, NamedTuple

import numpy as np
import torch

from banditlib.errors import InputError
from banditlib.samplers.indexed import USE_BATCH_SAMPLER
from banditlib.samplers.kernels import find_invalid_row
from banditlib.samplers.rewards import RewardFunction

MAX_REWARD = 1e30


class Feedback(NamedTuple):
    indices: np.ndarray  # int64 [n]
    logits: np.ndarray  # float32 [n, classes]
    labels: np.ndarray  # int64 [n], -1 where ignored
    rewards: np.ndarray | None = None  # float64 [n], from a reward function


def read_feedback(
    indices: Any, logits: Any, labels: Any, size: int, class_count: int, ignore_index: int
) -> Feedback:
    """Copy a batch to NumPy, or raise `InputError`. `class_count` is 0 until the first batch."""
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        found = logits.dtype if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(f"logits must be a float tensor, the model's output before softmax, got {found}")
    indices, labels, shape = to_array(indices), to_array(labels), tuple(logits.shape)
    if indices.ndim > 1 and len(shape) > 2:
        raise InputError(f"the indices have shape {list(indices.shape)}; {USE_BATCH_SAMPLER}")
    if len(shape) != 2 or shape[1] < 2:
        raise InputError(
            f"logits must have shape [batch, classes] with at least two classes, got {list(shape)}; "
            "per-token and per-pixel targets are not supported; for one logit z, pass cat([0 * z, z], 1)"
        )
    if class_count and shape[1] != class_count:
        raise InputError(f"logits have {shape[1]} classes, but earlier batches had {class_count}")
    if labels.dtype.kind not in "iu" or labels.shape != shape[:1]:
        raise InputError(
            f"labels must be {shape[0]} integer class numbers, one for each row of logits, got "
            f"{labels.dtype} of shape {list(labels.shape)}; soft and multi-label targets are not supported; "
            "for mixup or CutMix, pass the unmixed labels and mix="
        )
    if indices.dtype.kind not in "iu" or indices.shape != shape[:1]:
        raise InputError(
            f"indices must be {shape[0]} integers, one for each row of logits, got {indices.dtype} of shape "
            f"{list(indices.shape)}; take them from bl.Indexed(dataset), and leave them out of float casts"
        )
    indices, labels = indices.astype(np.int64), labels.astype(np.int64)
    row = find_invalid_row(indices, labels, size, shape[1], ignore_index)
    if row >= 0 and not 0 <= indices[row] < size:
        raise InputError(
            f"index {indices[row]} is outside the sampler's range, 0 to {size - 1}; give the sampler "
            "len(dataset), and wrap the data set that the loader gets, as in bl.Indexed(Subset(...))"
        )
    if row >= 0:
        raise InputError(
            f"example {indices[row]} has label {labels[row]}, but {shape[1]} logits allow 0 to {shape[1] - 1}"
        )
    return Feedback(indices, np.ascontiguousarray(logits.float().numpy(force=True)), labels)


def add_rewards(batch: Feedback, reward: RewardFunction, device: torch.device, min_reward: float) -> Feedback:
    """`batch` with the values of a reward function, which is called with tensors on `device`."""
    parts = batch.indices, batch.logits, np.maximum(batch.labels, 0)
    rewards = to_array(reward(*(torch.tensor(part, device=device) for part in parts))).astype(float)
    usable = np.isfinite(batch.logits).all(1) & (batch.labels >= 0)
    if rewards.shape != usable.shape or not ((rewards >= min_reward) & (rewards < MAX_REWARD))[usable].all():
        raise InputError(
            f"reward must return {len(usable)} numbers from {min_reward:g} to {MAX_REWARD:g}, one per example"
        )
    return batch._replace(rewards=np.where(usable, rewards, np.nan))


def to_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)

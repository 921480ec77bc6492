"""Cross-entropy with a weight and a target for each example, on plain or mixed batches."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from banditlib.errors import InputError


class Advice(NamedTuple):
    """A method's loss is the mean of weights × cross-entropy(logits, targets)."""

    weights: torch.Tensor  # [n]
    targets: torch.Tensor  # [n, classes], probabilities


def to_dense_targets(weights: torch.Tensor | None, targets: torch.Tensor, class_count: int) -> Advice:
    """Expand the short forms: None for weights of 1, and labels for targets."""
    if targets.ndim == 1:
        targets = (targets[:, None] == torch.arange(class_count, device=targets.device)).float()
    return Advice(torch.ones_like(targets[:, 0]) if weights is None else weights, targets)


def read_mix(mix: Any, logits: torch.Tensor) -> torch.Tensor:
    """`mix[row, example]` is the example's fraction of that row of a mixed batch."""
    mix, row_count = torch.as_tensor(mix).to(logits.device, torch.float32), len(logits)
    if mix.shape != (row_count, row_count) or not ((mix >= 0).all() & ((mix.sum(1) - 1).abs() < 0.01).all()):
        raise InputError(
            f"mix must have shape [{row_count}, {row_count}] and contain each example's fraction of each "
            f"mixed input, so that its rows sum to 1, got shape {list(mix.shape)}; see docs/samplers.md"
        )
    return mix


def mix_targets(advice: Advice, mix: torch.Tensor) -> Advice:
    """Advice under which a mixed input's loss is the mix of its examples' losses."""
    contributions = mix * advice.weights
    weights = contributions.sum(1)
    with torch.autocast(mix.device.type, enabled=False):
        return Advice(weights, contributions / weights.clamp_min(1e-30)[:, None] @ advice.targets)


def compute_weighted_loss(
    logits: torch.Tensor,
    weights: torch.Tensor | None,
    targets: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """`F.cross_entropy`, each example's term times its entry of `weights`.

    `targets` contains labels [n] or probabilities [n, classes], where a row of zeros is an ignored example.
    """
    is_hard = targets.ndim == 1
    if logits.dtype != torch.float64:
        logits = logits.float()
    weight = None if weight is None else weight.to(logits.dtype)
    options = {"ignore_index": ignore_index if is_hard else -100, "label_smoothing": label_smoothing}
    if is_hard and weights is None:
        return F.cross_entropy(logits, targets, weight, reduction=reduction, **options)  # type: ignore[arg-type]
    losses = F.cross_entropy(logits, targets, weight, reduction="none", **options)  # type: ignore[arg-type]
    target_mass = targets != ignore_index if is_hard else targets.sum(1)
    if label_smoothing:
        losses = losses * target_mass
    if weights is not None:
        losses = losses * weights
    if reduction != "mean":
        return {"none": losses, "sum": losses.sum()}[reduction]
    if weight is not None:  # as cross_entropy does, divide by the class weights in the batch
        target_mass = weight[targets * target_mass] * target_mass if is_hard else targets @ weight
    return losses.sum() / target_mass.sum()

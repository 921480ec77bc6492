"""One training loop for every method."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import trange

from banditlib.data.augment import Crops, to_batch
from banditlib.devices import HAS_TRITON, AsyncLogitQueue, CapturedStep, autocast
from banditlib.errors import InputError
from banditlib.models.densenet import DenseNet40, has_triton_blocks
from banditlib.recipe import DECAY_FRACTIONS, Recipe
from banditlib.samplers import Sampler
from banditlib.samplers.loss import compute_weighted_loss, mix_targets, to_dense_targets

COMPILE_FROM_STEPS = 20_000  # `torch.compile` takes up to a minute, which only a long run recovers


class Trainer:
    """Trains `model` on the batches that `sampler` draws.

    Parameters
    ----------
    model : torch.nn.Module
        Maps a batch of inputs to logits.
    inputs : array or Tensor of shape (n, features) or (n, height, width, channels)
        All training inputs, which are copied to `device`.
    labels : array of int, shape (n,)
        The observed labels.
    sampler : Sampler
        Of size n.
    recipe : Recipe
        The epochs, the optimiser and its schedule.
    augment : Crops, optional
        The views of an image, of which each draw takes one at random.
    seed : int, default 0
        Seeds the views and mixup.
    device : str, default "cpu"
        A PyTorch device.
    criterion : callable, optional
        `f(logits, targets, indices)`, which returns each example's loss, in place of cross-entropy.
    captured : bool, default True
        Whether a GPU replays each step as one CUDA graph, which in a long run is compiled too.

    Raises
    ------
    InputError
        If `recipe.optimizer` is unknown, or `criterion` does not return one loss per example.
    FloatingPointError
        From `fit`, if the loss diverges.

    Examples
    --------
    >>> import numpy as np, torch, banditlib as bl
    >>> inputs, labels = torch.eye(2).repeat(8, 1), np.arange(16) % 2
    >>> sampler = bl.UniformSampler(16, 8, epochs=5)
    >>> losses = Trainer(torch.nn.Linear(2, 2), inputs, labels, sampler, Recipe(5, 8)).fit()
    >>> losses[-1] < losses[0]
    True
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: np.ndarray | torch.Tensor,
        labels: np.ndarray,
        sampler: Sampler,
        recipe: Recipe,
        augment: Crops | None = None,
        seed: int = 0,
        device: str = "cpu",
        criterion: Callable[..., torch.Tensor] | None = None,
        captured: bool = True,
    ) -> None:
        self.device = torch.device(device)
        self.model = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.inputs = torch.as_tensor(inputs).contiguous().to(self.device)
        self.labels = np.asarray(labels, np.int64)
        self.sampler, self.recipe, self.augment, self.seed = sampler, recipe, augment, seed
        self.optimizer = _make_optimizer(self.model, recipe)
        self.epoch = 0
        on_gpu = self.device.type == "cuda"
        self.criterion = criterion.to(self.device) if isinstance(criterion, nn.Module) else criterion
        self._parts = ["model", "optimizer", "sampler"]
        if isinstance(criterion, nn.Module):
            self._parts.append("criterion")
        self._loss_sum = torch.zeros((), device=self.device)
        self._graph = CapturedStep(self._step, self.optimizer, self.device) if on_gpu and captured else None
        is_long = len(sampler) * recipe.epochs >= COMPILE_FROM_STEPS
        is_fused = isinstance(model, DenseNet40) and model.fused and has_triton_blocks(self.device)
        compiled = self._graph and is_long and HAS_TRITON and not (is_fused and recipe.mixed_precision)
        self._forward = torch.compile(self.model, dynamic=False) if compiled else self.model
        self._logit_queue = AsyncLogitQueue(lag=int(on_gpu))

    def fit(self, progress: bool = False) -> list[float]:
        """Train the remaining epochs. Returns the mean loss of each."""
        epochs = trange(self.epoch, self.recipe.epochs, unit="epoch", leave=False, disable=not progress)
        return [self.train_epoch() for _ in epochs]

    def train_epoch(self, callback: Callable[[np.ndarray, torch.Tensor], None] | None = None) -> float:
        """Train one epoch, and return its mean loss. `callback` gets each batch's indices and logits."""
        self.model.train()
        rng = np.random.default_rng([self.seed, self.epoch])
        steps, total = len(self.sampler), self._loss_sum.zero_()
        for step, indices in enumerate(self.sampler.arrays(), self.epoch * steps):
            decays = sum(step >= fraction * steps * self.recipe.epochs for fraction in DECAY_FRACTIONS)
            self.optimizer.param_groups[0]["lr"] = self.recipe.learning_rate * 0.1**decays
            views = rng.integers(len(self.augment) if self.augment else 1, size=len(indices))
            weights, targets = self.sampler.advice(indices, self.labels[indices])
            mixup_lambda = rng.beta(self.recipe.mixup, self.recipe.mixup) if self.recipe.mixup else None
            partner_fraction = None
            if mixup_lambda is not None:
                partner_fraction = np.array(min(mixup_lambda, 1 - mixup_lambda), np.float32)
            batch = (indices, views, weights, targets, partner_fraction)
            logits = (self._graph or self._step)(*batch)
            self._give_feedback(self._logit_queue.read(indices, logits), callback)
        self._give_feedback(self._logit_queue.drain(), callback)
        self.epoch += 1
        if not total.isfinite():
            raise FloatingPointError(f"training diverged in epoch {self.epoch}; lower the learning rate")
        return total.item() / steps

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to continue after an epoch."""
        parts = {name: getattr(self, name).state_dict() for name in self._parts}
        return parts | {"epoch": self.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._parts:
            getattr(self, name).load_state_dict(state[name])
        self.epoch = state["epoch"]
        if self._graph:  # it refers to the optimiser's previous tensors
            self._graph.signature = ()

    def _step(self, *batch: Any) -> torch.Tensor:
        """Update the model on one batch, and return its logits."""
        moved: Any = (None if part is None else torch.as_tensor(part, device=self.device) for part in batch)
        indices, views, weights, targets, partner_fraction = moved
        inputs = to_batch(self.augment(self.inputs, indices, views) if self.augment else self.inputs[indices])
        if partner_fraction is not None:  # each example dominates its own row, and is scored on it
            inputs = inputs.lerp(inputs.roll(1, 0), partner_fraction)
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad = None
        with autocast(self.device, self.recipe.mixed_precision):
            logits = self._forward(inputs).float()
        if partner_fraction is not None:
            identity = torch.eye(len(indices), device=self.device)
            mix = identity.lerp(identity.roll(1, 0), partner_fraction)
            weights, targets = mix_targets(to_dense_targets(weights, targets, logits.shape[1]), mix)
        if self.criterion is None:
            loss = compute_weighted_loss(logits, weights, targets)
        elif (losses := self.criterion(logits, targets, indices)).shape == indices.shape:
            loss = (losses if weights is None else losses * weights).mean()
        else:
            raise InputError(f"loss must give one number for each example, got shape {list(losses.shape)}")
        loss.backward()
        self.optimizer.step()
        self._loss_sum += loss.detach()
        return logits.detach()

    def _give_feedback(
        self, batches: list[tuple[np.ndarray, torch.Tensor]], callback: Callable | None
    ) -> None:
        for indices, logits in batches:
            self.sampler.observe(indices, logits, self.labels[indices])
            if callback:
                callback(indices, logits)


@torch.inference_mode()
def predict(
    model: nn.Module, inputs: np.ndarray | torch.Tensor, batch_size: int | None = None
) -> torch.Tensor:
    """The model's outputs in evaluation mode, on the CPU. `batch_size` is 1,000 on a GPU, else 256."""
    device = next(model.parameters()).device
    batch_size = batch_size or (1000 if device.type == "cuda" else 256)
    model.eval()
    return torch.cat(
        [model(to_batch(part.to(device))) for part in torch.as_tensor(inputs).split(batch_size)]
    ).cpu()


def _make_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=0.9, **options)
    if recipe.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), **options)
    raise InputError(f"optimizer must be 'sgd' or 'adam', got {recipe.optimizer!r}")

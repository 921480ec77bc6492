"""The data and the network of a training run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from banditlib.data import cifar
from banditlib.data.augment import Crops, make_crop_and_flip
from banditlib.data.public import load_digit_images
from banditlib.experiments.own import OwnData
from banditlib.models.densenet import DenseNet40
from banditlib.models.small import MLP, ConvNet
from banditlib.models.stem import PatchStem, make_stem_crops

CLASS_COUNT = 10
NETWORK_FACTORIES: dict[str, Callable[[int], nn.Module]] = {  # from the number of classes
    "mlp": partial(MLP, 64),
    "convnet": ConvNet,
    "wide_convnet": partial(ConvNet, width=2),
    "densenet40": DenseNet40,
}


@dataclass(frozen=True)
class Task:
    inputs: torch.Tensor
    labels: np.ndarray  # the clean labels
    test_inputs: torch.Tensor
    test_labels: np.ndarray
    augment: Crops | None
    class_count: int = CLASS_COUNT


@lru_cache(1)  # consecutive runs in one process share a task
def load_task(dataset: str | OwnData, size: int, network: Any, held_out: bool = False) -> Task:
    """The first `size` training examples, and the test set.

    With `held_out`, the last tenth of all training examples is the test set, and is not trained on.
    """
    if isinstance(dataset, OwnData):
        (inputs, _, test, test_labels), labels = dataset.arrays, dataset.true_labels
    elif dataset == "digits":
        pixels, digits = load_digit_images()
        inputs, labels, test, test_labels = pixels[:size], digits[:size], pixels[size:], digits[size:]
    else:
        inputs, labels = cifar.load_cifar10("train", None if held_out else size)
        test, test_labels = cifar.load_cifar10("test", 1 if held_out else None)
    if held_out:
        train_count = len(labels) - len(labels) // 10
        test, test_labels, size = inputs[train_count:], labels[train_count:], min(size, train_count)
    inputs, labels = inputs[:size], labels[:size]
    if dataset == "cifar10_16px":
        inputs, test = _downsample_images(inputs), _downsample_images(test)
    if network in ("convnet", "wide_convnet"):
        stem = PatchStem(inputs)
        return Task(
            stem.compute_views(inputs), labels, stem.compute_centre_view(test), test_labels, make_stem_crops()
        )
    task = Task(torch.tensor(inputs), labels, torch.tensor(test), test_labels, None)
    if isinstance(dataset, OwnData):
        return replace(task, class_count=dataset.class_count)
    side = inputs.shape[1]
    return task if dataset == "digits" else replace(task, augment=make_crop_and_flip(side, shift=side // 8))


def _downsample_images(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 16, 2, 16, 2, 3).mean((2, 4), np.float32).round().astype(np.uint8)


def build_network(
    network: str | Callable[[int], nn.Module], seed: int, class_count: int = CLASS_COUNT
) -> nn.Module:
    """A network whose initial weights depend on the seed alone."""
    with use_seed(seed):
        return (NETWORK_FACTORIES[network] if isinstance(network, str) else network)(class_count)


@contextmanager
def use_seed(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore the caller's afterwards."""
    gpus = [torch.device(device)] if device.startswith("cuda") else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield

"""Executing a `TrainingRun`: labels, sampler, epochs and checkpoints."""

import inspect
import logging
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn
from tqdm.auto import trange

from banditlib import samplers
from banditlib.data.cifar import load_human_labels
from banditlib.data.noise import add_label_noise
from banditlib.devices import autocast, limit_to_one_thread
from banditlib.errors import InputError
from banditlib.experiments.job import Context
from banditlib.experiments.own import OwnData
from banditlib.experiments.recorder import Recorder
from banditlib.experiments.tasks import CLASS_COUNT, Task, build_network, load_task, use_seed
from banditlib.files import atomic_write
from banditlib.models.stem import CHANNELS, GRID
from banditlib.recipe import Recipe
from banditlib.samplers.bandit import BanditSampler
from banditlib.samplers.base import ShufflingSampler
from banditlib.samplers.state import to_arrays, to_tensors
from banditlib.training import Trainer, predict

if TYPE_CHECKING:
    from banditlib.experiments.runs import TrainingRun

CHECKPOINT_FORMAT = 1
CHECKPOINT_SECONDS = 10  # epochs shorter than this share a checkpoint
SAMPLERS: dict[str, type[samplers.Sampler]] = {
    "uniform": samplers.UniformSampler,
    "active_bias": samplers.ActiveBiasSampler,
    "exp3": samplers.Exp3Sampler,
    "fpl": samplers.FPLSampler,
    "agreement": samplers.AgreementSampler,
    "trust": samplers.TrustSampler,
}


class Oracle(ShufflingSampler):
    """A reference that trains on the clean examples only, for as many steps as the methods."""

    def __init__(self, is_clean: np.ndarray, batch_size: int, epochs: int, seed: int) -> None:
        super().__init__(len(is_clean), batch_size, epochs=epochs, seed=seed)
        self.clean_indices = np.flatnonzero(is_clean)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        return np.resize(rng.permutation(self.clean_indices), len(self) * self.batch_size)


class TrainingResult(NamedTuple):
    task: Task
    trainer: Trainer
    recorder: Recorder


def load_noisy_task(run: "TrainingRun") -> tuple[Task, np.ndarray]:
    """A run's data, and the labels that it trains on."""
    task = load_task(run.dataset, run.size, run.network, run.held_out)
    if isinstance(run.noise, str):
        labels = load_human_labels(run.noise, task.labels)
    else:
        observed = (
            run.dataset.arrays[1][: len(task.labels)] if isinstance(run.dataset, OwnData) else task.labels
        )
        labels = add_label_noise(
            observed, run.noise, run.noise_kind, features=task.inputs, classes=task.class_count, seed=run.seed
        ).labels
    if run.imbalance == 1:
        return task, labels
    keep_probabilities = run.imbalance ** (-task.labels / (task.class_count - 1))
    is_kept = np.random.default_rng([run.seed, 2]).random(len(labels)) < keep_probabilities
    return replace(task, inputs=task.inputs[is_kept], labels=task.labels[is_kept]), labels[is_kept]


def train(run: "TrainingRun", context: Context) -> TrainingResult:
    task, labels = load_noisy_task(run)
    batch_size, epochs = run.recipe.batch_size, run.recipe.epochs
    if run.method == "oracle":
        sampler: samplers.Sampler = Oracle(labels == task.labels, batch_size, epochs, run.seed)
    else:
        sampler_class = run.sampler or SAMPLERS.get(run.method, samplers.UniformSampler)
        sampler = sampler_class(len(labels), batch_size, epochs=epochs, seed=run.seed, **run.options)
    model = build_network(run.network, run.seed, task.class_count)
    criterion: Any = run.loss
    if inspect.isclass(criterion.func if isinstance(criterion, partial) else criterion):
        criterion = criterion(len(labels), task.class_count)
    trainer = Trainer(
        model,
        task.inputs,
        labels,
        sampler,
        run.recipe,
        augment=task.augment,
        seed=run.seed,
        device=context.device,
        criterion=criterion,
        captured=not run.custom_digests.keys() & {"network", "loss"},  # a CUDA graph cannot capture all code
    )
    recorder = Recorder(sampler, labels, labels != task.labels)
    test_inputs = task.test_inputs.to(context.device)
    if context.checkpoint and context.checkpoint.exists():
        _restore_checkpoint(context.checkpoint, trainer, recorder)

    saved_at = time.time()
    bar_options = {
        "desc": run.name,
        "unit": "epoch",
        "leave": False,
        "delay": 2,
        "disable": not context.progress,
    }
    for _ in trange(trainer.epoch, epochs, **bar_options):
        with use_seed(run.seed << 20 | trainer.epoch, context.device):  # the same dropout after a resume
            loss = trainer.train_epoch(recorder.record_batch)
        with autocast(trainer.device, run.recipe.mixed_precision):
            predicted = predict(model, test_inputs).argmax(1).numpy()
        recorder.record_epoch(loss, predicted, task.test_labels)
        must_stop = context.is_past_deadline() and trainer.epoch < epochs
        if context.checkpoint and (must_stop or time.time() - saved_at >= CHECKPOINT_SECONDS):
            state = {"format": CHECKPOINT_FORMAT, "trainer": trainer.state_dict()}
            with atomic_write(context.checkpoint) as file:
                torch.save(state | {"recorder": to_tensors(recorder.arrays)}, file)
            saved_at = time.time()
        if must_stop:
            raise TimeoutError(f"{run.name} stopped after epoch {trainer.epoch}")
    if isinstance(sampler, BanditSampler) and not sampler.throttle:
        logging.getLogger(__name__).warning("%s sampled uniformly: its options set no pressure", run.name)
    return TrainingResult(task, trainer, recorder)


def _restore_checkpoint(path: Path, trainer: Trainer, recorder: Recorder) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a corrupt archive raises many exception types
        logging.getLogger(__name__).warning("%s is corrupt; its run starts again", path.name)
        return
    if state["format"] != CHECKPOINT_FORMAT:
        raise InputError(
            f"{path.name} has format {state['format']}, not {CHECKPOINT_FORMAT}; upgrade banditlib"
        )
    trainer.load_state_dict(state["trainer"])
    recorder.arrays = to_arrays(state["recorder"])


@cache
def measure_seconds_per_example(dataset: str, network: str, recipe: Recipe, device: str) -> float:
    """The training time per example, from about a second of steps on random inputs."""
    side = 16 if dataset == "cifar10_16px" else 32
    shape = {"mlp": (64,), "densenet40": (side, side, 3)}.get(network, (GRID, GRID, CHANNELS))
    size = recipe.batch_size * (1 if (network, device) == ("densenet40", "cpu") else 40)
    rng, sampler = np.random.default_rng(0), samplers.UniformSampler(size, recipe.batch_size, epochs=2)
    inputs, labels = rng.standard_normal((size, *shape), np.float32), rng.integers(CLASS_COUNT, size=size)
    trainer = Trainer(build_network(network, 0), inputs, labels, sampler, recipe, device=device)
    clock = time.process_time if device == "cpu" else time.perf_counter
    with limit_to_one_thread():
        trainer.train_epoch()  # warm-up
        start = clock()
        trainer.train_epoch()
    return (clock() - start) / size


class TrainedFeatures(NamedTuple):
    features: np.ndarray  # the inputs of the network's last layer
    test_features: np.ndarray
    labels: np.ndarray  # observed
    true_labels: np.ndarray
    test_labels: np.ndarray
    suspect_order: np.ndarray


def train_for_features(run: "TrainingRun", context: Context) -> TrainedFeatures:
    task, trainer, _ = train(run, context)
    model, inputs = trainer.model, task.inputs
    if isinstance(model, nn.Sequential):
        model[-1] = nn.Identity()
    else:
        model.head = nn.Identity()
    if task.augment:
        inputs = task.augment(
            inputs, torch.arange(len(inputs)), torch.full((len(inputs),), task.augment.identity_view)
        )
    features, test_features = predict(model, inputs).numpy(), predict(model, task.test_inputs).numpy()
    order = np.argsort(-trainer.sampler.compute_log_odds(), kind="stable")
    return TrainedFeatures(features, test_features, trainer.labels, task.labels, task.test_labels, order)

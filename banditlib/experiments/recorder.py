"""The metrics of a training run. The mask of mislabeled examples is used here, never by a sampler."""

import numpy as np
import torch
from scipy.special import entr

from banditlib.experiments.job import Arrays
from banditlib.samplers import Sampler, TrustSampler, UniformSampler
from banditlib.samplers.bandit import BanditSampler

WINDOW_EPOCHS = 1000 / 391  # the paper's first and last 1,000 steps, as draws per example
TRACED_WEIGHT_COUNT = 24  # weights plotted in Figure 4
HISTOGRAM_BIN_COUNT = 100  # of the histogram of the weights
MAX_SCORED_EXAMPLES = 10_000  # above this only Trust stores scores, which would triple a record's size
AUM_FRACTIONS = {"aum": 0.5, "aum_early": 0.2}  # of the run; as published, AUM ends at the first decay


class Recorder:
    """Collects the arrays of a record. `arrays` is all its state, so it can be checkpointed."""

    def __init__(self, sampler: Sampler, labels: np.ndarray, mislabeled: np.ndarray) -> None:
        self.sampler, self.labels, self.mislabeled = sampler, labels, mislabeled
        self.window_steps = min(round(WINDOW_EPOCHS * len(sampler)), sampler.steps)
        self.arrays: Arrays = {
            name: np.zeros(sampler.size, np.int32) for name in ("early_draws", "late_draws")
        }
        self.arrays["draws"] = sampler.draws
        self.stores_scores = sampler.size <= MAX_SCORED_EXAMPLES or isinstance(sampler, TrustSampler)
        self.aum_fractions = (
            AUM_FRACTIONS if self.stores_scores and isinstance(sampler, UniformSampler) else {}
        )
        self.arrays |= {name: np.zeros(sampler.size) for name in self.aum_fractions}

    def record_batch(self, indices: np.ndarray, logits: torch.Tensor) -> None:
        step = self.sampler.feedback_count // self.sampler.batch_size
        if step <= self.window_steps:
            np.add.at(self.arrays["early_draws"], indices, 1)
        if step > self.sampler.steps - self.window_steps:
            np.add.at(self.arrays["late_draws"], indices, 1)
        for name, fraction in self.aum_fractions.items():
            if self.sampler.progress <= fraction:
                other_logits = logits.numpy().copy()
                label_index = np.arange(len(indices)), self.labels[indices]
                label_logits, other_logits[label_index] = other_logits[label_index], -np.inf
                self.arrays[name][indices] += label_logits - other_logits.max(axis=1)
                self.arrays.setdefault(f"{name}_draws", np.zeros(self.sampler.size))[indices] += 1

    def record_epoch(self, loss: float, predicted: np.ndarray, test_labels: np.ndarray) -> None:
        draws, is_misclassified = self.sampler.draws, predicted != test_labels
        epoch_draws, self.arrays["draws"] = draws - self.arrays["draws"], draws
        self.arrays["class_errors"] = (
            100 * np.bincount(test_labels, is_misclassified) / np.bincount(test_labels)
        )
        row = {
            "train_loss": loss,
            "test_error": 100 * is_misclassified.mean(),
            "mislabeled_share": epoch_draws[self.mislabeled].sum() / epoch_draws.sum(),
            "coverage": np.mean(draws > 0),
            "draw_entropy": _compute_entropy(epoch_draws),
            **self.sampler.measures(),
        }
        if isinstance(self.sampler, BanditSampler):
            weights = self.sampler.weights
            row["entropy"] = _compute_entropy(weights)
            row["histogram_entropy"] = _compute_entropy(np.histogram(weights, HISTOGRAM_BIN_COUNT)[0])
            stride = max(1, len(weights) // TRACED_WEIGHT_COUNT)
            row["traced_weights"] = weights[::stride][:TRACED_WEIGHT_COUNT]
            row["lowest_weights"] = np.sort(weights)[:TRACED_WEIGHT_COUNT]
            row["positive_weights"] = np.mean(weights > 0)
        unrecorded = [np.nan] * len(self.arrays.get("test_error", ()))  # a checkpoint may lack a curve
        for name, value in row.items():
            self.arrays[name] = np.array([*self.arrays.get(name, unrecorded), value], np.float32)

    def get_curves(self) -> Arrays:
        """The arrays that a tuning run stores."""
        names = "train_loss", "test_error", "class_errors", "mislabeled_share", *self.sampler.measures()
        return {name: self.arrays[name] for name in names}

    def get_arrays(self) -> Arrays:
        arrays = dict(self.arrays)
        for name in self.aum_fractions:
            arrays[name] = (arrays[name] / np.maximum(arrays.pop(f"{name}_draws", 0), 1)).astype(np.float16)
        if self.stores_scores:
            arrays["suspicion"] = self.sampler.compute_log_odds().astype(np.float16)
        return arrays | {"mislabeled": self.mislabeled}


def _compute_entropy(masses: np.ndarray) -> float:
    return entr(masses / masses.sum()).sum() if masses.any() else np.nan

"""The half of a sampler that learns from the batches that were trained on."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch

from banditlib.bandits import Draw
from banditlib.errors import InputError
from banditlib.label_errors import LabelErrorScores, TopKPredictions, build_suspects_table, score_label_errors
from banditlib.samplers.batching import BatchSource
from banditlib.samplers.distributed import gather_feedback, get_world_size
from banditlib.samplers.feedback import MAX_REWARD, Feedback, add_rewards, read_feedback
from banditlib.samplers.first_draws import FirstDrawTest
from banditlib.samplers.loss import Advice, compute_weighted_loss, mix_targets, read_mix, to_dense_targets
from banditlib.samplers.rewards import Reward, resolve_reward
from banditlib.samplers.state import Schema
from banditlib.samplers.statistics import ExampleStatistics

if TYPE_CHECKING:
    import pandas as pd


class Judgement(NamedTuple):
    can_judge: bool  # false if the network predicts unseen labels no better than chance
    noise_rate: float  # an estimate if the labels are taken to be noisy, otherwise NaN


class Sampler(BatchSource):
    """A `batch_sampler` that learns from the logits of the batches that it draws.

    A new method implements `draw` and, as it needs, `learn` and `advice`, and names its state in `saved`.

    Parameters
    ----------
    size : int
        The number of examples.
    batch_size : int, default 128
        The global batch, split evenly over the ranks of a distributed run. Every batch is full.
    epochs, steps : int
        The planned length of training; give exactly one. Training may continue past it.
    seed : int, default 0
        The seed of the sampler's own generator.
    reward : str or callable, default "variance"
        "variance" (of the label's probability over the last 10 draws), "agreement", "margin", "loss",
        "entropy", or `f(indices, logits, labels)` returning one number per example, of either sign.
    delay : int, default 0
        Draw each batch this many steps before it is needed. Runs are then the same for any number of loader
        workers, as long as workers × prefetch_factor is at most `delay`.

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> import numpy as np, banditlib as bl
    >>> from banditlib.bandits import Draw
    >>> class FirstExamples(bl.Sampler):
    ...     def draw(self):
    ...         return Draw(np.arange(self.batch_size), np.ones(self.batch_size))
    >>> list(FirstExamples(4, batch_size=2, epochs=1))
    [[0, 1], [0, 1]]
    """

    saved: ClassVar[Schema] = {
        "trained": "feedback_count",
        "statistics": "statistics",
        "first_draw_test": "first_draw_test",
    }
    default_reward = "variance"
    min_reward = -MAX_REWARD
    memorises_labels = True  # if so, only the network's early predictions are informative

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
    ) -> None:
        super().__init__(size, batch_size, epochs, steps, seed, delay)
        reward = self.default_reward if reward is None else reward
        self.reward = resolve_reward(reward)  # None if `statistics` computes it
        self.feedback_count = 0  # examples
        self.statistics = ExampleStatistics(self.size, keeps_history=reward == "variance")
        self.first_draw_test = FirstDrawTest()

    # What a method defines, beside `draw`

    def learn(self, indices: np.ndarray, rewards: np.ndarray, importance: np.ndarray) -> None:
        """Update the method from rewards, and the importance weights with which the examples were drawn."""

    def advice(self, indices: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Return float32 loss weights [n] or None, and labels [n] or float32 targets [n, classes]."""
        return None, labels

    def end_epoch(self) -> None:
        """Called when the feedback of another epoch is complete."""
        self.statistics.end_epoch(self.completed_epochs)

    @property
    def weights(self) -> np.ndarray:
        """How much the method favours each example, shape (size,)."""
        return np.ones(self.size)

    def measures(self) -> dict[str, float]:
        """Return the method's custom metrics, which a grid records after each epoch."""
        return {}

    # Feedback

    @property
    def completed_epochs(self) -> int:
        """The number of whole epochs of feedback."""
        return self.feedback_count // (len(self) * self.batch_size)

    @property
    def progress(self) -> float:
        """The fraction of the planned training that has feedback."""
        return self.feedback_count / (self.steps * self.batch_size)

    @property
    def draws(self) -> np.ndarray:
        """The selection counts: how often each example has been trained on, shape (size,)."""
        return self.statistics.draws.copy()

    def loss(
        self,
        indices: Any,
        logits: torch.Tensor,
        labels: Any,
        weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        mix: Any = None,
    ) -> torch.Tensor:
        """Learn from a batch, and return the loss to minimise.

        Parameters
        ----------
        indices : Tensor or array-like of int, shape (n,)
            The examples' indices, as `Indexed` yields them.
        logits : Tensor of float, shape (n, classes)
            The model's output before softmax.
        labels : Tensor or array-like of int, shape (n,)
            The observed labels, unmixed.
        weight, ignore_index, reduction, label_smoothing
            As for `torch.nn.functional.cross_entropy`.
        mix : Tensor of shape (n, n), optional
            After mixup or CutMix: `mix[row, example]` is that example's fraction of that input.

        Returns
        -------
        Tensor
            The cross-entropy under the method's weights and targets: a scalar, or shape (n,) for "none".

        Raises
        ------
        InputError
            If a shape, dtype, index or label is invalid, or the examples are in no batch that was drawn.

        Examples
        --------
        >>> import torch, banditlib as bl
        >>> sampler = bl.UniformSampler(4, batch_size=2, epochs=1)
        >>> sampler.loss(next(iter(sampler)), torch.zeros(2, 2), [0, 1])
        tensor(0.6931)
        """
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        weights, targets = self._advise_and_observe(indices, logits, labels, ignore_index, mix)
        return compute_weighted_loss(logits, weights, targets, weight, -1, reduction, label_smoothing)

    def update(
        self, indices: Any, logits: torch.Tensor, labels: Any, ignore_index: int = -100, mix: Any = None
    ) -> Advice:
        """Learn from a batch, and return the weights and targets for a custom loss.

        The parameters and errors are those of `loss`.

        Returns
        -------
        Advice
            `weights` of shape (n,), and target probabilities `targets` of shape (n, classes).
        """
        weights, targets = self._advise_and_observe(indices, logits, labels, ignore_index, mix)
        return to_dense_targets(weights, targets, logits.shape[1])

    def observe(self, indices: Any, logits: torch.Tensor, labels: Any) -> None:
        """Learn from a batch, whose parameters and errors are those of `loss`.

        With `advice` before the step and this call one step later, a loop need not synchronise with a GPU.
        """
        self._observe(self._read(indices, logits, labels, -100))

    def _read(self, indices: Any, logits: torch.Tensor, labels: Any, ignore_index: int) -> Feedback:
        batch = read_feedback(indices, logits, labels, self.size, self.statistics.class_count, ignore_index)
        return (
            batch if self.reward is None else add_rewards(batch, self.reward, logits.device, self.min_reward)
        )

    def _advise_and_observe(
        self, indices: Any, logits: torch.Tensor, labels: Any, ignore_index: int, mix: Any
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        batch = self._read(indices, logits, labels, ignore_index)
        unmixed = batch.indices, batch.labels
        if mix is not None:
            # An example is scored on the input that it dominates, and not at all if there is none.
            fractions, rows = (mix := read_mix(mix, logits)).max(0)
            labels = np.where(fractions.numpy(force=True) >= 0.5, batch.labels, -1)
            batch = self._read(indices, logits[rows], labels, -1)
        weights, targets = self.advice(*unmixed)
        self._observe(batch)
        on_device = None if weights is None else torch.from_numpy(weights).to(logits.device)
        advice = on_device, torch.from_numpy(targets).to(logits.device)
        return advice if mix is None else mix_targets(to_dense_targets(*advice, logits.shape[1]), mix)

    def _observe(self, batch: Feedback) -> None:
        if get_world_size() > 1:
            batch = gather_feedback(batch, self.queue.get_expected_batch())
        importance = self.queue.acknowledge_batch(batch.indices)
        rewards = self.statistics.record(batch, early_only=self.memorises_labels)
        if not self.completed_epochs:
            self.first_draw_test.add_batch(
                batch.logits, batch.labels, self.statistics.draws[batch.indices] == 1
            )
        epochs_before, self.feedback_count = self.completed_epochs, self.feedback_count + len(rewards)
        if math.isnan(rewards.sum()):
            usable = ~np.isnan(rewards)
            if (~usable & (batch.labels >= 0)).any():
                warnings.warn(
                    "some logits are NaN or infinite; the sampler skips those examples", stacklevel=4
                )
            self.learn(batch.indices[usable], rewards[usable], importance[usable])
        else:
            self.learn(batch.indices, rewards, importance)
        if self.completed_epochs > epochs_before:
            self.end_epoch()
        self._after_feedback()

    # Results

    def judge(self, assume_noise: bool | None = None) -> Judgement:
        """Return `can_judge`, which is false for a network at chance level, and the estimated `noise_rate`.

        `assume_noise` and the errors are those of `suspects`. Unless noise is assumed, the rate is NaN.
        """
        scores = self._score_labels(assume_noise)
        return Judgement(scores.can_judge, scores.noise_rate)

    def compute_log_odds(self) -> np.ndarray:
        """The log-odds of each example's score in `suspects`, in the order of the examples."""
        return self._score_labels(None).log_odds

    def suspects(
        self,
        ids: Sequence[Any] | None = None,
        classes: Sequence[Any] | None = None,
        assume_noise: bool | None = None,
    ) -> "pd.DataFrame":
        """Rank all examples by how strongly the network contradicts their labels.

        Parameters
        ----------
        ids, classes : sequence, optional
            Names for the examples and for the classes.
        assume_noise : bool, optional
            Whether the labels are known to be noisy, which flags more of them and gives a noise rate.
            By default true for `AgreementSampler` and `TrustSampler(assume_noise=True)`, and otherwise if
            the network's confident errors are frequent and unlike those that class overlap causes.

        Returns
        -------
        DataFrame
            The columns example, label, suggested, score, flagged, draws and position. Examples without
            feedback come last.

        Raises
        ------
        InputError
            If no batch has been fed back, or `ids` or `classes` has the wrong length.
        """
        if not (scores := self._score_labels(assume_noise)).can_judge:
            warnings.warn(
                "the labels cannot be judged, so none is flagged: on examples that it had not trained on, "
                "the network did no better than chance; improve the features or the learning rate",
                stacklevel=2,
            )
        return build_suspects_table(self._get_predictions(), scores, ids, classes, draws=self.draws)

    def _is_noisy(self) -> bool:
        return self.statistics.shows_label_noise()

    def _get_predictions(self) -> TopKPredictions:
        statistics = self.statistics
        labels = np.where(statistics.observation_counts > 0, statistics.labels, -1)
        tables = statistics.label_probabilities, statistics.top_classes, statistics.top_probabilities
        return TopKPredictions(labels, *tables, statistics.class_count)

    def _score_labels(self, assume_noise: bool | None) -> LabelErrorScores:
        if not self.statistics.observation_counts.any():
            raise InputError(
                "there are no suspects before training: feed batches back with sampler.loss first"
            )
        return score_label_errors(
            self._get_predictions(),
            assume_noise=self._is_noisy() if assume_noise is None else assume_noise,
            can_judge=not self.first_draw_test.is_at_chance_level,
        )


class ShufflingSampler(Sampler):
    """Draws an epoch at a time, by default each example once. A short last batch is filled from the start."""

    saved: ClassVar[Schema] = {"shuffles": "shuffle_count", "remaining": "remaining"}
    shuffle_count = 0
    remaining = np.zeros(0, np.int64)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of the next epoch, `len(self) * batch_size` of them."""
        return np.resize(rng.permutation(self.size), len(self) * self.batch_size)

    def draw(self) -> Draw:
        if not len(self.remaining):
            self.remaining = self.order(np.random.default_rng([self.seed, self.shuffle_count, 1]))
            self.shuffle_count += 1
        batch, self.remaining = self.remaining[: self.batch_size], self.remaining[self.batch_size :]
        return Draw(batch, np.full(self.batch_size, self.size / self.batch_size))

    def restart(self) -> None:
        self.remaining = self.remaining[:0]

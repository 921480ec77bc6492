"""The half of a sampler that issues batches to a loader. It does not use logits or labels."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from banditlib.bandits import Draw
from banditlib.errors import InputError, require_count
from banditlib.samplers.distributed import get_rank_slice
from banditlib.samplers.indexed import Batch
from banditlib.samplers.prefetch import PrefetchQueue
from banditlib.samplers.state import Schema, Stateful, pack_state, unpack_state


class BatchSource(Stateful, torch.utils.data.Sampler[list[int]]):
    """Turns `draw` into epochs that can be prefetched, split over ranks, saved and resumed."""

    saved: ClassVar[Schema] = {"seed": "seed", "schedule": "queue"}

    def __init__(
        self, size: int, batch_size: int, epochs: int | None, steps: int | None, seed: int, delay: int
    ) -> None:
        self.size = require_count("size, the number of examples,", size)
        self.batch_size = min(require_count("batch_size", batch_size), self.size)
        if (epochs is None) == (steps is None):
            raise InputError("give the planned length of training as either epochs= or steps=")
        self.steps = (
            require_count("steps", steps) if epochs is None else require_count("epochs", epochs) * len(self)
        )
        self.seed = require_count("seed", seed, 0)
        self.queue = PrefetchQueue(len(self), require_count("delay", delay, 0), self.draw)
        self.snapshots: dict[int, dict[str, Any]] = {}  # of an `EpochIterator`, by the batch count they need

    def draw(self) -> Draw:
        """Return the next global batch: its indices, and their importance weights."""
        raise NotImplementedError

    def restart(self) -> None:
        """Called when an epoch begins although the previous one was not finished."""

    def __len__(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        return EpochIterator(self)

    def arrays(self) -> Iterator[np.ndarray]:
        """Iterate over one epoch as NumPy arrays: this rank's shard of each batch."""
        queue, shard = self.queue, get_rank_slice(self.batch_size)
        if not queue.completed_count and not queue.remaining_count:
            warnings.warn(
                "the sampler got no feedback in a whole epoch, so it is only shuffling; compute the loss "
                "with sampler.loss(indices, logits, labels), or call sampler.update with the same arguments",
                stacklevel=3,
            )
        if queue.begin_epoch():
            self.restart()
        for _ in range(queue.remaining_count):
            yield queue.issue_batch()[shard]

    def truncate_epoch(self) -> None:
        """End this epoch with the last batch that has feedback, so that a resumed run begins a new one."""
        if self.queue.truncate_epoch():
            self.restart()

    @property
    def epoch(self) -> int:
        """The number of finished epochs. After loading, continue with `range(sampler.epoch, epochs)`."""
        return self.queue.epoch

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, as tensors and plain values. Prefetched batches are issued again."""
        return pack_state(self._describe(), super().state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, from this release or an earlier one.

        Raises
        ------
        InputError
            If `state` belongs to a sampler of another class, `size` or `batch_size`.
        """
        super().load_state_dict(unpack_state(self._describe(), state))
        self.snapshots.clear()

    def _describe(self) -> str:
        return f"{type(self).__name__}({self.size}, batch_size={self.batch_size})"

    def _after_feedback(self) -> None:
        self.queue.draw_ahead()
        for count in [count for count in self.snapshots if count <= self.queue.completed_count]:
            self.snapshots.pop(count).update(self.state_dict())


class EpochIterator(Iterator[list[int]]):
    """One epoch, as a loader iterates over it.

    `StatefulDataLoader` takes the state for a batch when it fetches that batch, several steps before the
    training on it. So it gets an empty snapshot here, which is filled when the batch has its feedback.
    """

    def __init__(self, source: BatchSource) -> None:
        self.source, self.batches = source, source.arrays()

    def __next__(self) -> list[int]:
        batch = Batch(next(self.batches).tolist())
        batch.size = self.source.size
        return batch

    def state_dict(self) -> dict[str, Any]:
        queue = self.source.queue
        if queue.issued_count > queue.completed_count:
            return self.source.snapshots.setdefault(queue.issued_count, {})
        return {}

    def load_state_dict(self, snapshot: dict[str, Any]) -> None:
        if snapshot:
            self.source.load_state_dict(snapshot)

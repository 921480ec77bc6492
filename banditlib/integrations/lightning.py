"""A sampler under Lightning."""

import tempfile
import uuid
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from banditlib.errors import InputError
from banditlib.samplers import Sampler

_SAMPLERS: WeakValueDictionary[str, Sampler] = WeakValueDictionary()  # of the process that made the callbacks


class SamplerCallback(Callback):
    """Keeps the sampler's state in Lightning's checkpoints, and returns it from spawned processes.

    Parameters
    ----------
    sampler : Sampler
        The training loader's `batch_sampler`.

    Raises
    ------
    InputError
        In a distributed `fit`, unless the trainer has `use_distributed_sampler=False`.

    Examples
    --------
    >>> import banditlib as bl
    >>> SamplerCallback(bl.TrustSampler(100, epochs=2)).state_dict()["sampler"]
    'TrustSampler(100, batch_size=100)'
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.key, self.is_fitting = sampler, uuid.uuid4().hex, False
        _SAMPLERS[self.key] = sampler

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.is_fitting = stage == "fit"
        if (
            self.is_fitting
            and trainer.world_size > 1
            and trainer._accelerator_connector.use_distributed_sampler
        ):
            raise InputError(
                "the sampler splits each batch over the ranks itself; set use_distributed_sampler=False"
            )

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        queue = self.sampler.queue
        if queue.completed_count - queue.epoch_start >= trainer.num_training_batches:  # limit_train_batches
            self.sampler.truncate_epoch()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # ddp_fork and ddp_spawn return `trainer.state` to the main process, and call no hook there.
        if trainer.local_rank == 0 and getattr(trainer.strategy.launcher, "_start_method", None):
            with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:  # too large for their pipe
                torch.save(self.sampler.state_dict(), file)
            vars(trainer.state)[self.key] = _SavedState(self.key, file.name)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.is_fitting:  # testing an earlier checkpoint must not rewind the sampler
            self.sampler.load_state_dict(state_dict)


class _SavedState:
    """Loads itself into the main process's sampler on arriving there."""

    def __init__(self, key: str, path: str) -> None:
        self.key, self.path = key, path

    def __deepcopy__(self, memo: Any) -> "_SavedState":
        return self  # Lightning copies it first, which would otherwise go through __reduce__

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_saved_state, (self.key, self.path)


def _load_saved_state(key: str, path: str) -> None:
    _SAMPLERS[key].load_state_dict(torch.load(path, weights_only=True))
    Path(path).unlink()

"""A sampler under the Hugging Face `Trainer`."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import seed_worker

from banditlib.errors import InputError
from banditlib.files import atomic_write
from banditlib.samplers import Indexed, Sampler, TrustSampler

INDEX, STATE_FILE = "banditlib_index", "banditlib_sampler.pt"
# The Trainer's own ways to choose batches, each with its value when off. Versions differ in which they have.
CONFLICTING_ARGUMENTS = {
    "group_by_length": False,
    "train_sampling_strategy": "random",
    "auto_find_batch_size": False,
}
LOADER_ARGUMENTS = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context")


class SamplerTrainer(Trainer):
    """A `Trainer` for classification whose batches and loss come from `sampler`.

    Parameters
    ----------
    *args, **kwargs
        Those of `transformers.Trainer`, which differ between its versions.
    sampler : Sampler
        Of size `len(train_dataset)`. Its `batch_size` replaces `per_device_train_batch_size`.

    Raises
    ------
    InputError
        If an argument also chooses batches, the data set is a stream, or a batch has no single label.
    """

    def __init__(self, *args: Any, sampler: Sampler, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampler = sampler
        self._untrained_state = None if self.model_init is None else sampler.state_dict()
        for name, disabled in CONFLICTING_ARGUMENTS.items():
            if getattr(self.args, name, disabled) != disabled:
                raise InputError(f"the sampler chooses the batches, so {name} cannot apply; leave it out")
        requested, shard_size = (
            self.args.per_device_train_batch_size,
            sampler.batch_size // self.args.world_size,
        )
        if requested not in (shard_size, TrainingArguments.per_device_train_batch_size):
            warnings.warn(
                f"per_device_train_batch_size is {requested}, but the sampler's {shard_size} applies",
                stacklevel=2,
            )
        self._train_batch_size = shard_size  # for the Trainer's count of samples a second
        self.args.ignore_data_skip = False  # `_ResumedBatches` relies on the skipping
        self.model_accepts_loss_kwargs = False  # so that the Trainer divides by the accumulation steps

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._untrained_state:  # model_init makes a new model, of which nothing is known yet
            confirmed = np.flatnonzero(getattr(self.sampler, "confirmed", ()))
            self.sampler.load_state_dict(self._untrained_state)
            if isinstance(self.sampler, TrustSampler):
                self.sampler.confirm(confirmed)
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        dataset: Any = self.train_dataset
        options: Any = {name: getattr(self.args, f"dataloader_{name}", None) for name in LOADER_ARGUMENTS}
        if len(indexed := Indexed(dataset)) != self.sampler.size:
            raise InputError(
                f"the sampler was made for {self.sampler.size} examples; pass len(train_dataset)"
            )
        # Not passed through `accelerator.prepare`, which would split the batches a second time.
        return DataLoader(
            indexed,
            batch_sampler=_ResumedBatches(self.sampler),
            collate_fn=_IndexCollator(
                self._get_collator_with_removed_columns(self.data_collator, "training")
            ),
            worker_init_fn=partial(
                seed_worker, num_workers=options["num_workers"], rank=self.args.process_index
            ),
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
            **options,
        )

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if INDEX not in inputs:  # evaluation
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = dict(inputs)
        names = [name for name in self.label_names or ["labels"] if name in inputs]
        if len(names) != 1:
            raise InputError(
                f"a sampler needs one label for each example, but label_names is {self.label_names} and the "
                f"batch has {[name for name in inputs if name != INDEX]}; name one of these in label_names"
            )
        indices, labels = inputs.pop(INDEX), inputs.pop(names[0])
        outputs = model(**inputs)
        if self.compute_loss_func is None:
            smoothing = self.args.label_smoothing_factor
            loss = self.sampler.loss(indices, _get_logits(outputs), labels, label_smoothing=smoothing)
        else:
            advised = self._apply_advice(indices, outputs, labels)
            loss = self.compute_loss_func(*advised, num_items_in_batch=num_items_in_batch)
            if self.args.average_tokens_across_devices and num_items_in_batch is not None:
                loss = loss * self.accelerator.num_processes  # as the Trainer does: the count spans all ranks
        return (loss, outputs) if return_outputs else loss

    def _apply_advice(
        self, indices: torch.Tensor, outputs: Any, labels: torch.Tensor
    ) -> tuple[Any, torch.Tensor]:
        """Outputs and labels on which any loss follows the sampler's advice, on average.

        The labels are drawn from its targets, and each row's gradient is scaled by its weight.
        """
        rng = np.random.default_rng([self.sampler.seed, self.sampler.feedback_count, self.args.process_index])
        weights, targets = self.sampler.update(indices, logits := _get_logits(outputs), labels)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient * weights[:, None].to(gradient))
        exponentials = torch.from_numpy(rng.exponential(size=targets.shape).astype(np.float32))
        drawn = (targets / exponentials.to(targets.device)).argmax(1)
        return outputs, torch.where(targets.any(1), drawn, labels)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            with atomic_write(Path(output_dir, STATE_FILE)) as file:
                torch.save(self.sampler.state_dict(), file)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            if not Path(checkpoint, STATE_FILE).is_file():
                raise InputError(
                    f"{checkpoint} has no {STATE_FILE}; resume from a full SamplerTrainer checkpoint"
                )
            self.sampler.load_state_dict(torch.load(Path(checkpoint, STATE_FILE), weights_only=True))


def _get_logits(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


class _ResumedBatches:
    """Starts a resumed epoch with empty placeholders for its finished batches, for the Trainer to skip."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        queue = self.sampler.queue
        if queue.is_resuming:
            yield from [[]] * ((queue.issued_count - queue.epoch_start) % len(self))
        yield from self.sampler


class _IndexCollator:
    """Keeps the indices away from the user's collator."""

    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, pairs: list[tuple[int, Any]]) -> dict[str, Any]:
        indices, items = zip(*pairs, strict=True)
        return {**self.collate(list(items)), INDEX: torch.tensor(indices)}

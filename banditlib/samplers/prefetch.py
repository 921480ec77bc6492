"""Which batches have been drawn, issued to a loader, and completed by their feedback."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditlib.bandits import Draw
from banditlib.errors import InputError


@dataclass
class PendingBatch:
    """An issued batch. `pending_mask` marks its examples without feedback, and is None for all."""

    draw: Draw
    pending_mask: np.ndarray | None = None


class PrefetchQueue:
    """Matches feedback to batches, which loaders fetch before the earlier ones have been trained on."""

    def __init__(self, epoch_length: int, delay: int, draw: Callable[[], Draw]) -> None:
        self.epoch_length, self.delay, self.draw = epoch_length, delay, draw
        self.drawn: deque[Draw] = deque()  # not yet issued
        self.pending: dict[int, PendingBatch] = {}  # by batch number
        self.issued_count = 0  # the number of the next batch
        self.completed_count = 0  # one past the newest batch with feedback
        self.epoch_start = 0
        self.started_epochs = 0
        self.is_resuming = False  # from loading until the next feedback

    def begin_epoch(self) -> bool:
        """Start a full epoch, or continue the saved one. Returns whether the previous one was abandoned."""
        is_unfinished = self.started_epochs > 0 and self.remaining_count > 0
        if self.is_resuming and is_unfinished:
            self.load_state_dict(self.state_dict())  # `next(iter(loader))` must not consume the replay
            return False
        if is_unfinished:
            self.drawn.clear()
        # Feedback may come one epoch late. Anything older was skipped.
        self.pending = {number: batch for number, batch in self.pending.items() if number >= self.epoch_start}
        if not self.started_epochs or self.completed_count > self.epoch_start:  # else nothing was trained
            self.started_epochs += 1
        self.epoch_start = self.issued_count
        return is_unfinished

    def truncate_epoch(self) -> bool:
        """Count the epoch as finished, and discard the prefetched batches. Returns whether any remained."""
        if self.completed_count >= self.epoch_end:
            return False
        self.drawn.clear()
        self.pending.clear()
        self.issued_count = self.completed_count = self.epoch_end
        return True

    @property
    def epoch_end(self) -> int:
        return self.epoch_start + self.epoch_length

    @property
    def remaining_count(self) -> int:
        """The batches of this epoch that have not been issued."""
        return self.epoch_end - self.issued_count

    @property
    def epoch(self) -> int:
        """The number of epochs that a resumed loop should not repeat."""
        return max(self.started_epochs - (self.completed_count < self.epoch_end), 0)

    def issue_batch(self) -> np.ndarray:
        self.draw_ahead()
        draw = self.drawn.popleft() if self.drawn else self.draw()
        self.pending[self.issued_count] = PendingBatch(draw)
        self.issued_count += 1
        return draw.arms

    def draw_ahead(self) -> None:
        """With a delay, draw batch t once batch t - delay - 1 is complete, whenever it is requested."""
        last_number = max(self.completed_count, self.epoch_start) + self.delay
        while self.delay and self.issued_count + len(self.drawn) <= last_number:
            self.drawn.append(self.draw())

    def sort_pending(self) -> list[int]:
        """The numbers of the pending batches, in the order in which their feedback is expected."""
        first = max(self.completed_count - 1, self.epoch_start)
        return [n for n in self.pending if n >= first] + [n for n in reversed(self.pending) if n < first]

    def get_expected_batch(self) -> bytes:
        """The indices whose feedback is expected next, in a form that ranks can compare."""
        return b"".join(self.pending[number].draw.arms.tobytes() for number in self.sort_pending()[:1])

    def acknowledge_batch(self, indices: np.ndarray) -> np.ndarray:
        """Mark examples as complete, and return the importance weights with which they were drawn."""
        key, self.is_resuming = indices.tobytes(), False
        for number in (self.completed_count, *self.pending):
            batch = self.pending.get(number)
            if batch and batch.pending_mask is None and batch.draw.arms.tobytes() == key:
                self.completed_count = max(self.completed_count, number + 1)
                return self.pending.pop(number).draw.importance
        return self._acknowledge_examples(indices)

    def _acknowledge_examples(self, indices: np.ndarray) -> np.ndarray:
        """For batches that were split, concatenated or reordered."""
        importance, unmatched, masks = np.empty(len(indices)), np.arange(len(indices)), {}
        for number in self.sort_pending():
            (arms, batch_importance), mask = self.pending[number].draw, self.pending[number].pending_mask
            mask = np.ones(len(arms), bool) if mask is None else mask.copy()
            while True:  # repeats for an example that is in the batch twice
                _, rows, batch_rows = np.intersect1d(indices[unmatched], arms[mask], return_indices=True)
                if not len(rows):
                    break
                batch_rows = np.flatnonzero(mask)[batch_rows]
                importance[unmatched[rows]], mask[batch_rows] = batch_importance[batch_rows], False
                unmatched, masks[number] = np.delete(unmatched, rows), mask
            if not len(unmatched):
                break
        if len(unmatched):
            raise InputError(
                f"example {indices[unmatched[0]]} is in no batch that awaits feedback; pass the sampler as "
                "the loader's batch_sampler, take the indices from bl.Indexed, and feed back each training "
                "batch once and no validation batch"
            )
        for number, mask in masks.items():
            self.completed_count = max(self.completed_count, number + 1)
            self.pending[number].pending_mask = mask
            if not mask.any():
                del self.pending[number]
        return importance

    def state_dict(self) -> dict[str, Any]:
        """The state with the prefetched batches returned to the queue, to be issued again."""
        issued_count = max(self.completed_count, self.epoch_start)
        replay = [batch.draw for number, batch in self.pending.items() if number >= issued_count]
        return {
            "issued": issued_count,
            "fed": self.completed_count,
            "pass_start": self.epoch_start,
            "passes": self.started_epochs,
            "ahead": [list(draw) for draw in (*replay, *self.drawn)],
            "pending": [[n, *b.draw, b.pending_mask] for n, b in self.pending.items() if n < issued_count],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.issued_count, self.completed_count = state["issued"], state["fed"]
        self.epoch_start, self.started_epochs = state["pass_start"], state["passes"]
        self.drawn = deque(Draw(*draw) for draw in state["ahead"])
        self.pending = {n: PendingBatch(Draw(*draw), mask) for n, *draw, mask in state["pending"]}
        self.is_resuming = True

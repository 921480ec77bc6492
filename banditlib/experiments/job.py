"""The interface between a job and the store and grid."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Context:
    """A job's device, checkpoint and deadline. None of them is part of a record's key."""

    device: str = "cpu"
    checkpoint: Path | None = None  # a long job saves its state here, and resumes from it
    deadline: float | None = None  # as time.time(); past it, a job checkpoints and raises TimeoutError
    progress: bool = False

    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline


class Job(Protocol):
    """A deterministic computation whose result is stored once. Implementations are frozen dataclasses.

    Optional members are `uses_gpu`, `estimate_seconds(context)`, `list_downloads()`, which names the data
    that `run` would fetch, and `download_fingerprint`, the fingerprint of that data if known in advance.
    """

    @property
    def kind(self) -> str:
        """The category of the job, such as "training" or "correction"."""

    @property
    def version(self) -> int:
        """Incremented whenever the same settings would give a different result."""

    @property
    def name(self) -> str:
        """A readable prefix for the record's file name. It need not be unique."""

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that determines the result, as JSON values."""

    def fingerprint(self) -> str | None:
        """A digest of the local copy of the data, or None if there is none. Never downloads."""

    def run(self, context: Context) -> Arrays:
        """Compute the result, downloading the data if necessary."""

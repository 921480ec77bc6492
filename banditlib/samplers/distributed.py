"""Sharing batches and their feedback between the processes of a distributed run."""

import zlib
from typing import Any

import numpy as np
import torch.distributed as dist

from banditlib.errors import InputError
from banditlib.samplers.feedback import Feedback


def get_world_size() -> int:
    """Read on each use, because frameworks start the process group after the sampler is created."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank_slice(batch_size: int) -> slice:
    """This rank's shard of a global batch."""
    shard_size, remainder = divmod(batch_size, world_size := get_world_size())
    if remainder:
        raise InputError(
            f"batch_size is the global batch: make {batch_size} a multiple of {world_size} ranks"
        )
    start = dist.get_rank() * shard_size if world_size > 1 else 0
    return slice(start, start + shard_size)


def gather_feedback(local: Feedback, expected_batch: bytes) -> Feedback:
    """Every rank's feedback, in the order of the ranks, which must all expect the same batch."""
    gathered: list[Any] = [None] * get_world_size()
    dist.all_gather_object(gathered, (zlib.crc32(expected_batch), local))
    checksums, parts = zip(*gathered, strict=True)
    if len(set(checksums)) > 1:
        raise InputError(
            "the ranks drew different batches; give every rank's sampler the same seed (not seed + rank) and "
            "state, and either the same number of loader workers or a `delay` that covers their prefetching"
        )
    return Feedback(*(np.concatenate(column) for column in zip(*parts, strict=True) if column[0] is not None))

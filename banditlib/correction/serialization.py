"""A corrector's file: NumPy arrays and a JSON header, with no features and no pickle."""

import json
from operator import attrgetter
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from banditlib.correction.learner import Learner
from banditlib.errors import InputError
from banditlib.files import atomic_write

FORMAT = 2  # format 1 lacks the column names
# Array name in the file: attribute path from the `Learner`. The array names are part of the format.
SCHEMA = {
    "_checks": "queries.answered_draw_count",
    "_observed": "queries.observed_labels",
    "_current": "queries.current_labels",
    "_codes": "queries.codes",
    "_asked": "queries.is_queried",
    "_weights": "queries.importance_weights",
    "_draws": "queries.draw_count",
    "_estimate": "transition_estimate",
    "_table": "table",
    "_loss": "active_loss",
    "_reached": "fitted_tolerance",
    "_unbounded": "is_unbounded",
    "head.parameters": "model.parameters",
    "head.logits": "model.logits",
    "head.probabilities": "model.probabilities",
    "head._inverse": "model._inverse_hessian",
    "head._moves": "model._s_history",
    "head._changes": "model._y_history",
    "head._pairs": "model._pair_count",
    "head._slow_steps": "model._extra_step_count",
}


def write_state(path: str | Path, header: dict[str, Any], classes: np.ndarray, learner: Learner) -> None:
    arrays = {key: attrgetter(attribute_path)(learner) for key, attribute_path in SCHEMA.items()}
    with atomic_write(Path(path)) as file:
        np.savez(file, header=json.dumps(header | {"format": FORMAT}), classes=classes, **arrays)


def read_state(path: str | Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays."""
    try:
        with open(path, "rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
        header = json.loads(arrays["header"].item())
        version = header["format"]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is corrupt, or was not written by LabelCorrector.save") from None
    if version not in (1, FORMAT):
        raise InputError(f"{path} has format {version}, but this banditlib reads up to {FORMAT}; upgrade it")
    return header, arrays


def restore_state(learner: Learner, arrays: dict[str, np.ndarray]) -> None:
    for key, attribute_path in SCHEMA.items():
        owner, _, name = attribute_path.rpartition(".")
        value = arrays[key] if arrays[key].ndim else arrays[key].item()
        setattr(getattr(learner, owner) if owner else learner, name, value)

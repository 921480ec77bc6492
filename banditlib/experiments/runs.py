"""One training run as a job for the grid."""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from banditlib.data import cifar, public
from banditlib.data.sources import find_data
from banditlib.errors import InputError, require_between, require_count
from banditlib.experiments.code_digest import compute_code_digest, get_code_name
from banditlib.experiments.job import Arrays, Context
from banditlib.experiments.own import OwnData
from banditlib.recipe import Recipe

# Raise these when the same settings would train differently. tests/test_golden.py notices.
TRAINING_VERSION = 1
TRUST_REVISIONS = 2  # added for runs of that method alone
BANDIT_DEFAULT_REVISIONS = 1  # added for bandits that leave their pressure, shape or cap to the default
METHODS = ("uniform", "active_bias", "exp3", "fpl", "agreement", "trust")
NOISE_KINDS = ("symmetric", "pair", "instance")
# For each data set, the maximum `size` and the compatible networks.
DATASETS = {
    "digits": (1796, ("mlp",)),  # a run's test set is the remaining digits
    "cifar10": (50_000, ("convnet", "wide_convnet", "densenet40")),
    "cifar10_16px": (50_000, ("densenet40",)),
}


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return isinstance(value, Real | str | np.bool_ | None)


@dataclass(frozen=True)
class TrainingRun:
    """One training run: a job for `run_grid` and `stored_runs`.

    Runs with the same seed have the same label noise, initial weights and augmentation. Custom code and data
    are part of the run's key, by value.

    Parameters
    ----------
    dataset : {"digits", "cifar10", "cifar10_16px"} or OwnData
    size : int
        The number of training examples.
    network : {"mlp", "convnet", "wide_convnet", "densenet40"} or callable
        A callable takes the number of classes and returns a module.
    recipe : Recipe
        The number of epochs and the optimiser's settings.
    method : str, default "uniform"
        "uniform", "active_bias", "exp3", "fpl", "agreement", "trust" or "oracle"; with `sampler` or `loss`,
        any name.
    noise : float or str, default 0.0
        The noise rate, from 0 to 1, or the name of a CIFAR-10N label set, such as "worse_label".
    seed : int, default 0
    options : dict, optional
        Keyword arguments for the sampler. They may include functions and arrays.
    noise_kind : {"symmetric", "pair", "instance"}, default "symmetric"
    imbalance : float, default 1.0
        The ratio of the first class's size to the last's, at least 1.
    held_out : bool, default False
        Evaluate on held-out training examples, so that tuning never uses the test set.
    sampler : type, optional
        A subclass of `Sampler`.
    loss : callable, optional
        `f(logits, targets, indices)`, which returns losses of shape (batch,); or a module class with that
        `forward`, constructed with the numbers of examples and classes.

    Raises
    ------
    InputError
        If a value is unknown or out of range, or custom code refers to a value that cannot be pickled.

    Examples
    --------
    >>> TrainingRun("digits", 1200, "mlp", Recipe(epochs=5), method="fpl", noise=0.4).name
    'fpl-noise=0.4-seed=0'
    """

    dataset: str | OwnData
    size: int
    network: str | Callable[[int], Any]
    recipe: Recipe
    method: str = "uniform"
    noise: float | str = 0.0
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    noise_kind: str = "symmetric"
    imbalance: float = 1.0
    held_out: bool = False
    sampler: type | None = None
    loss: Callable[..., Any] | None = None
    # Computed at construction, because a worker receives a notebook's code without its source.
    custom_digests: dict[str, str] = field(init=False, repr=False)

    kind = "training"
    uses_gpu = True
    download_fingerprint = cifar.ORIGINAL  # no other data set of a training run is downloaded

    def __post_init__(self) -> None:
        if self.method not in (*METHODS, "oracle") and not (self.sampler or self.loss):
            raise InputError(
                f"method must be one of {', '.join(METHODS)}, or come with sampler= or loss=, "
                f"got {self.method!r}"
            )
        if not isinstance(self.dataset, OwnData) and self.dataset not in DATASETS:
            raise InputError(
                f"there is no data set {self.dataset!r}; choose {', '.join(DATASETS)}, or pass an OwnData"
            )
        max_size, networks = (
            (self.dataset.size, ()) if isinstance(self.dataset, OwnData) else DATASETS[self.dataset]
        )
        if isinstance(self.network, str) and self.network not in networks:
            choices = " or ".join([*networks, "one from a function f(class_count)"])
            raise InputError(f"{self.dataset_name} takes the network {choices}, not {self.network!r}")
        if require_count("size", self.size) > max_size:
            raise InputError(
                f"{self.dataset_name} has {max_size:,} examples to train on, got size={self.size:,}"
            )
        if not isinstance(self.noise, str):
            require_between("noise", self.noise, 0, 1)
        elif self.dataset not in ("cifar10", "cifar10_16px") or self.noise not in cifar.HUMAN_LABELS:
            raise InputError(
                f"noise must be a rate from 0 to 1 or, for CIFAR-10 only, one of "
                f"{', '.join(cifar.HUMAN_LABELS)}; got {self.noise!r}"
            )
        if self.noise_kind not in NOISE_KINDS:
            raise InputError(f"noise_kind must be one of {', '.join(NOISE_KINDS)}, got {self.noise_kind!r}")
        require_count("seed", self.seed, 0)
        require_between("imbalance", self.imbalance, 1)
        for name in ("pressure", "shape", "cap"):  # the notebooks' parameters; the sampler checks the others
            if not self.sampler and self.options.get(name) is not None:
                require_between(name, self.options[name], 0)
        lacks_true_labels = isinstance(self.dataset, OwnData) and not self.dataset.has_true_labels
        if self.method == "oracle" and lacks_true_labels and not self.noise:
            raise InputError(f"the oracle needs a noise rate, or the true_labels of {self.dataset_name}")
        for name, part in self._get_custom_parts().items():
            if not (inspect.isroutine(part) or isinstance(part, type | partial)):
                raise InputError(
                    f"{name} must be a function, a class or a partial, got a {type(part).__name__}"
                )
        object.__setattr__(self, "options", dict(self.options))
        object.__setattr__(self, "custom_digests", self._compute_digests())

    def _get_custom_parts(self) -> dict[str, Any]:
        parts = {"network": self.network, "sampler": self.sampler, "loss": self.loss}
        return {name: part for name, part in parts.items() if not isinstance(part, str | None)}

    def _get_custom_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if not _is_json(value)}

    def _compute_digests(self) -> dict[str, str]:
        parts = self._get_custom_parts() | ({"options": o} if (o := self._get_custom_options()) else {})
        digests = {name: compute_code_digest(part) for name, part in parts.items()}
        return digests | ({"dataset": self.dataset.fingerprint} if isinstance(self.dataset, OwnData) else {})

    def check_unchanged(self) -> None:
        """Raise `InputError` if the run would train with values other than those in its key."""
        if changed := [
            name for name, key in self._compute_digests().items() if key != self.custom_digests.get(name)
        ]:
            raise InputError(
                f"a value that the {changed[0]} of {self.name} refers to has changed since the run was "
                "created; create the run again, or bind the value with functools.partial"
            )

    @property
    def name(self) -> str:
        return f"{self.method}-noise={self.noise}-seed={self.seed}"

    @property
    def version(self) -> int:
        if self.method == "trust":
            return TRAINING_VERSION + TRUST_REVISIONS
        option_names = {name for name, value in self.options.items() if value is not None}
        uses_defaults = self.method == "fpl" and not {"shape", "cap"} <= option_names
        uses_defaults |= self.method in ("exp3", "fpl") and not {"pressure", "eta"} & option_names
        return TRAINING_VERSION + BANDIT_DEFAULT_REVISIONS * uses_defaults

    @property
    def dataset_name(self) -> str:
        return f"own:{self.dataset.name}" if isinstance(self.dataset, OwnData) else self.dataset

    @property
    def settings(self) -> dict[str, Any]:
        settings = {
            name: value for name, value in vars(self).items() if name not in ("loss", "custom_digests")
        }
        recipe = {name: value for name, value in asdict(self.recipe).items() if name != "mixup" or value}
        options = self.options | {name: get_code_name(v) for name, v in self._get_custom_options().items()}
        settings |= {"dataset": self.dataset_name, "recipe": recipe, "options": options}
        names = {name: get_code_name(part) for name, part in self._get_custom_parts().items()}
        return settings | names | ({"own_code": self.custom_digests} if self.custom_digests else {})

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "TrainingRun":
        if custom := [
            str(settings[name]) for name in settings.get("own_code", ["sampler"]) if settings[name]
        ]:
            raise InputError(f"this run needs code or data that banditlib lacks: {', '.join(custom)}")
        return replace(cls(**settings), recipe=Recipe(**settings["recipe"]))

    def fingerprint(self) -> str | None:
        """A digest of the local copy of the data set, or None if there is none."""
        if isinstance(self.dataset, OwnData):
            return self.dataset.fingerprint
        return public.fingerprint(self.dataset)

    def list_downloads(self) -> list[str]:
        """The data that `run` would download."""
        fingerprint = self.fingerprint()
        downloads = [] if fingerprint else ["CIFAR-10 (163 MB)"]
        needs_label_file = isinstance(self.noise, str) and fingerprint in (None, cifar.ORIGINAL)
        if needs_label_file and not find_data(f"**/{cifar.HUMAN_FILE}"):
            downloads.append("the labels of CIFAR-10N")
        return downloads

    # `execution` imports torch, which takes seconds and which reading records does not need.

    def run(self, context: Context) -> Arrays:
        from banditlib.experiments.execution import train

        recorder = train(self, context).recorder
        return recorder.get_curves() if self.held_out else recorder.get_arrays()

    def estimate_seconds(self, context: Context) -> float:
        from banditlib.experiments.execution import measure_seconds_per_example

        if not isinstance(self.dataset, str) or not isinstance(self.network, str):
            return math.nan
        # An epoch also evaluates CIFAR-10's 10,000 test images, each at a third of the cost.
        example_count = self.recipe.epochs * (self.size + (0 if self.dataset == "digits" else 10_000 / 3))
        return example_count * measure_seconds_per_example(
            self.dataset, self.network, self.recipe, context.device
        )

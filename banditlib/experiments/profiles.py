"""The scales at which the experiments run, and the runs of each experiment."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from banditlib.errors import InputError
from banditlib.experiments import settings
from banditlib.experiments.runs import METHODS, TrainingRun
from banditlib.experiments.settings import Options
from banditlib.recipe import Recipe

NOISE_LEVELS = (0.4, 0.2, 0.0, 0.5, 0.1, 0.3)  # in execution order
HEADLINE_NOISE, SWEEP_NOISE, TUNING_SEED = 0.4, 0.5, 100
PAPER_METHODS = METHODS[:4]
_FPL_FIRST = ("uniform", "fpl", "agreement", "exp3", "active_bias")  # for profiles whose runs take hours
_SAMPLER_METHODS = {
    "ActiveBiasSampler": "active_bias",
    "Exp3Sampler": "exp3",
    "FPLSampler": "fpl",
    "TrustSampler": "trust",
    "AgreementSampler": "agreement",
}


@dataclass(frozen=True)
class Profile:
    """A data set, a network and each method's options. Its methods list the runs of each experiment.

    Parameters
    ----------
    name, description : str
    base : TrainingRun
        The data set, network and recipe of every run.
    seeds : sequence of int
    options : dict of str to dict
        Each method's tuned sampler options.
    candidates : dict of str to list of dict, optional
        The hyperparameter trials from which `options` were chosen.
    noises : sequence of float, default (0.4, 0.2, 0.0, 0.5, 0.1, 0.3)
        The noise rates of the main grid, in execution order.
    methods : sequence of str, default the first paper's four and "agreement"
        The methods of the main grid.
    extra_experiments : sequence of str, default ()
        The names of the methods of this class that list further experiments.
    notebooks : str, default "2"
        The numbers of the notebooks that plot this profile, a digit each.

    Examples
    --------
    >>> profile = replace(get_profile("quick"), seeds=[0])
    >>> [run.name for run in profile.grid(["uniform", "fpl"], [0.4])]
    ['uniform-noise=0.4-seed=0', 'fpl-noise=0.4-seed=0']
    """

    name: str
    description: str
    base: TrainingRun
    seeds: Sequence[int]
    options: dict[str, Options]
    candidates: dict[str, list[Options]] = field(default_factory=dict)
    noises: Sequence[float] = NOISE_LEVELS
    methods: Sequence[str] = (*PAPER_METHODS, "agreement")
    extra_experiments: Sequence[str] = ()
    notebooks: str = "2"

    def run(self, method: str, noise: float | str, seed: int = 0, **changes: Any) -> TrainingRun:
        """Create one run.

        Parameters
        ----------
        method : str
        noise : float or str
        seed : int, default 0
        **changes
            Other fields of `TrainingRun`. `options` are merged into the profile's; `mixup` among them goes
            to the recipe. A `sampler` that subclasses a built-in one starts from that one's tuned options.

        Returns
        -------
        TrainingRun
        """
        bases = (base.__name__ for base in getattr(changes.get("sampler"), "__mro__", ()))
        tuned_method = next((_SAMPLER_METHODS[name] for name in bases if name in _SAMPLER_METHODS), method)
        options = self.options.get(tuned_method, {}) | changes.pop("options", {})
        if options.get("eta") is not None:
            options.pop("pressure", None)
        recipe = changes.pop("recipe", self.base.recipe)
        recipe = replace(recipe, mixup=float(options.pop("mixup", recipe.mixup)))
        return replace(
            self.base, method=method, noise=noise, seed=seed, options=options, recipe=recipe, **changes
        )

    def with_fpl(self, **options: float | None) -> "Profile":
        """The same profile with other options for FPL. None keeps the tuned value."""
        changed = {name: value for name, value in options.items() if value is not None}
        return replace(self, options=self.options | {"fpl": self.options["fpl"] | changed})

    def grid(
        self,
        methods: Sequence[str] | None = None,
        noises: Sequence[float | str] | None = None,
        seeds: Sequence[int] | None = None,
        **changes: Any,
    ) -> list[TrainingRun]:
        """Create a run for every combination, ordered by seed, then noise, then method.

        Parameters
        ----------
        methods, noises, seeds : sequence, optional
            By default the profile's.
        **changes
            As for `run`.

        Returns
        -------
        list of TrainingRun

        Raises
        ------
        InputError
            If an argument is not a non-empty sequence, or contains an invalid value.
        """
        axes: list[Any] = []
        for name, requested in (("seeds", seeds), ("noises", noises), ("methods", methods)):
            values = getattr(self, name) if requested is None else requested
            if isinstance(values, str) or not isinstance(values, Collection) or len(values) == 0:
                raise InputError(f"{name} must be a non-empty list or None, got {values!r}")
            axes.append(values)
        return [self.run(method, noise, seed, **changes) for seed, noise, method in product(*axes)]

    def tuning(self) -> list[TrainingRun]:
        """The hyperparameter trials, evaluated on held-out training examples."""
        base = replace(self.base, noise=HEADLINE_NOISE, seed=TUNING_SEED, held_out=True)
        return [replace(base, method=m, options=o) for m, trials in self.candidates.items() for o in trials]

    def sweep(self) -> list[TrainingRun]:
        changes = [("fpl", {name: value}) for name, values in settings.SWEEP.items() for value in values]
        changes += settings.REPORTED.values()
        return [self.run(method, SWEEP_NOISE, self.seeds[0], options=options) for method, options in changes]

    @property
    def compared_noises(self) -> list[float | str]:
        """Synthetic noise and, where the data has it, human noise."""
        return [HEADLINE_NOISE] if self.base.dataset == "digits" else [HEADLINE_NOISE, "worse_label"]

    def trust(self) -> list[TrainingRun]:
        """Trust and Agreement between Uniform and the oracle, on synthetic and human noise."""
        return self.grid(("trust", "agreement", "oracle", "uniform"), self.compared_noises)

    def beyond(self) -> list[TrainingRun]:
        """Further runs for notebook 06: mixup, the paper's methods, and clean or nearly clean labels."""
        runs = self.grid(("trust", "oracle"), self.compared_noises, options=settings.MIXUP)
        runs += self.grid(PAPER_METHODS[1:], self.compared_noises) + self.grid(("uniform", "trust"), [0.0])
        if self.base.dataset == "digits":
            return runs
        return runs + self.grid(("uniform", "trust", "oracle"), ["aggre_label"], [0])

    def hard_cases(self) -> list[TrainingRun]:
        cases = list(product(("uniform", "agreement", "trust"), settings.HARD_CASES.values()))
        return [self.run(method, seed=seed, **case) for seed in self.seeds for method, case in cases]

    def ablation(self, variant: str) -> list[TrainingRun]:
        """Trust with one change, a run for each seed."""
        return self.grid(["trust"], [HEADLINE_NOISE], options=settings.ABLATIONS[variant])

    def ablations(self) -> list[TrainingRun]:
        return [run for variant in settings.ABLATIONS for run in self.ablation(variant)]

    def variant(self, name: str) -> list[TrainingRun]:
        """One of `settings.VARIANTS` with one seed, on symmetric, human and instance-dependent noise."""
        (method, options), seeds = settings.VARIANTS[name], self.seeds[:1]
        runs = self.grid([method], self.compared_noises, seeds, options=options)
        return runs + self.grid([method], [HEADLINE_NOISE], seeds, options=options, noise_kind="instance")

    def variants(self) -> list[TrainingRun]:
        return [run for name in settings.VARIANTS for run in self.variant(name)]


def _make_profiles() -> dict[str, Profile]:
    """New objects on each call, so that one caller's edits affect no other."""
    schedule = Recipe(epochs=200, mixed_precision=True)
    papers_recipe = replace(schedule, weight_decay=1e-4)
    everything = ("sweep", "trust", "beyond", "hard_cases", "ablations", "variants")
    profiles = [
        Profile(
            "quick",
            "1,200 digits, MLP, 60 epochs",
            TrainingRun("digits", 1200, "mlp", Recipe(epochs=60, batch_size=64)),
            range(2),
            settings.TUNED["quick"],
            extra_experiments=everything,
            notebooks="2345679",
        ),
        Profile(
            "cpu",
            "10,000 CIFAR-10 images, small network, 200 epochs",
            TrainingRun("cifar10", 10_000, "convnet", schedule),
            range(3),
            settings.TUNED["cpu"],
            settings.CANDIDATES,
            extra_experiments=everything,
            notebooks="123456789",
        ),
        Profile(
            "full",
            "50,000 CIFAR-10 images, small wide network, 200 epochs",
            TrainingRun("cifar10", 50_000, "wide_convnet", papers_recipe),
            range(2),
            settings.TUNED["cpu"],
            extra_experiments=["trust"],
            notebooks="234",
        ),
        Profile(
            "densenet",
            "5,000 CIFAR-10 images at 16 × 16, DenseNet-40, 200 epochs",
            TrainingRun("cifar10_16px", 5_000, "densenet40", papers_recipe),
            range(1),
            settings.TUNED["cpu"],
            noises=[HEADLINE_NOISE],
            methods=(*_FPL_FIRST, "trust"),
        ),
        Profile(
            "paper",
            "50,000 CIFAR-10 images, DenseNet-40, 200 epochs",
            TrainingRun("cifar10", 50_000, "densenet40", papers_recipe),
            range(5),
            settings.TUNED["cpu"],
            methods=_FPL_FIRST,
            extra_experiments=["trust", "sweep"],
            notebooks="23457",
        ),
    ]
    return {profile.name: profile for profile in deepcopy(profiles)}


PROFILES = _make_profiles()


def get_profile(name: str) -> Profile:
    """Return a new copy of a built-in profile.

    Parameters
    ----------
    name : {"quick", "cpu", "full", "densenet", "paper"}

    Returns
    -------
    Profile

    Raises
    ------
    InputError
        If `name` is unknown.

    Examples
    --------
    >>> get_profile("quick").description
    '1,200 digits, MLP, 60 epochs'
    """
    if not isinstance(name, str) or name not in PROFILES:
        raise InputError(f"profile must be one of {', '.join(PROFILES)}, got {name!r}")
    return _make_profiles()[name]


def get_feature_run(profile_name: str, seed: int) -> TrainingRun:
    """The run whose network provides the features for label correction."""
    profile = get_profile(profile_name)
    return profile.run("trust", profile.compared_noises[-1], seed)

"""The label correction runs of each profile."""

from dataclasses import replace
from typing import Any

from banditlib.errors import InputError
from banditlib.experiments.correction_network import NetworkBudgetRun
from banditlib.experiments.correction_trials import BUNDLED, CLEAN, CorrectionRun
from banditlib.experiments.job import Job

DATASETS = {
    "quick": BUNDLED,
    "cpu": ("a1a", "w1a", "mushrooms", "ijcnn1"),
    "paper": ("a1a", "w1a", "mushrooms", "ijcnn1", "ad", "cod-rna", "covtype"),
}
# What each of the supplement's figures changes. Figure 6 adds U-WURL.
FIGURES: dict[int, dict[str, Any]] = {
    1: {},
    2: {"rho_minus": 0.2},
    3: {"regularization": 10.0},
    4: {"burn_in": 0},
    5: {"kappa": 0.1},
    6: {},
}
METHODS = ("passive", "uncertainty", "relabeling", "wurl", "ml", "em", "map")
NETWORK_SEEDS = {"quick": 1, "cpu": 3, "paper": 3}


def list_figure_runs(profile: str, figure: int, **baseline: Any) -> list[CorrectionRun]:
    """The runs of one figure, which varies the `baseline` settings. Figures share unchanged runs."""
    if profile not in DATASETS:
        raise InputError(f"profile must be one of {', '.join(DATASETS)}, got {profile!r}")
    base = CorrectionRun("", "", **baseline | FIGURES[figure])
    if profile == "quick":
        base = replace(base, trials=3, budget=100, train_rows=300, test_rows=1000)
    methods = (*METHODS, "unbiased", CLEAN) if figure == 6 else (*METHODS, CLEAN)
    return [
        replace(base, dataset=name, method=method).shared()
        for name in DATASETS[profile]
        for method in methods
    ]


def list_experiments(profile: str) -> dict[str, list[Job]]:
    """Each run once, in execution order."""
    baseline = list_figure_runs(profile, 6)
    varied = dict.fromkeys(run for figure in (2, 3, 4, 5) for run in list_figure_runs(profile, figure))
    return {
        "correction": [*baseline],
        "correction_settings": [run for run in varied if run not in baseline],
        "correction_join": [NetworkBudgetRun(profile, seed) for seed in range(NETWORK_SEEDS[profile])],
    }


def make_job(settings: dict[str, Any]) -> Job:
    """The job whose `settings` these are."""
    if settings["method"] == NetworkBudgetRun.method:
        return NetworkBudgetRun(settings["profile"], settings["seed"])
    return CorrectionRun(**settings)

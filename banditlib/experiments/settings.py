"""The samplers' options in the experiments: the candidates, those chosen, and those varied."""

from collections.abc import Sequence
from typing import Any

Options = dict[str, Any]

_RAW: Options = {"warmup": 0.0, "typical_reward": 0.02}  # rewards count as they come, as in the paper
_RESCALED: Options = {"warmup": 0.1, "typical_reward": None}
# The two readings of the paper's "Fréchet(0.45)": the shape α itself, or the extreme-value index 1/α.
HEAVY, LIGHT = 0.45, 2.22
PAPER_CAP = 1.28  # M = 500 for 50,000 examples in batches of 128


def _fpl(pressure: float, shape: float, cap: float = PAPER_CAP) -> Options:
    return {"pressure": pressure, "cap": cap, "shape": shape, **_RAW}


def _exp3(pressure: float, rewards: Options = _RAW) -> Options:
    return {"pressure": pressure, **rewards}


def _active_bias(smoothing: float, warmup: float) -> Options:
    return {"smoothing": smoothing, "warmup": warmup}


# Every method gets as many trials, on `cpu`. The lowest last-epoch error on held-out training images wins.
CANDIDATES: dict[str, list[Options]] = {
    "fpl": [
        *(_fpl(pressure, LIGHT) for pressure in (5, 10, 20, 40)),
        _fpl(20, LIGHT, cap=10),
        *(_fpl(pressure, HEAVY) for pressure in (100, 300)),
        _fpl(30, HEAVY, cap=10),
    ],
    "exp3": [
        *(_exp3(pressure) for pressure in (10, 20, 30, 50, 100)),
        *(_exp3(pressure, _RESCALED) for pressure in (5, 10, 30)),
    ],
    "agreement": [
        {"exponent": exponent, "warmup_epochs": epochs} for exponent in (2, 3, 4, 6) for epochs in (3, 8)
    ],
    "active_bias": [
        _active_bias(smoothing, warmup) for smoothing in (0, 0.1, 0.3, 1) for warmup in (0.05, 0.2)
    ],
}
TUNED: dict[str, dict[str, Options]] = {
    "quick": {"active_bias": _active_bias(0, 0.05), "exp3": _exp3(5), "fpl": _fpl(100, HEAVY)},
    "cpu": {
        "active_bias": _active_bias(0, 0.05),
        "exp3": _exp3(50),
        "fpl": _fpl(10, LIGHT),
        "agreement": {"exponent": 6, "warmup_epochs": 8},
    },
}
SWEEP: dict[str, Sequence[float]] = {
    "pressure": (2, 5, 10, 20, 40, 96),
    "shape": (HEAVY, 1, 1.5, LIGHT, 3),
    "cap": (0.25, 0.64, PAPER_CAP, 2.56, 10),  # M = 100, 250, 500, 1,000 and 3,900 at the paper's size
}
# The paper's constants as pressures, which mean the same at any size. docs/departures.md derives them.
REPORTED: dict[str, tuple[str, Options]] = {
    "FPL, shape 2.22": ("fpl", _fpl(96, LIGHT)),
    "FPL, shape 0.45": ("fpl", _fpl(0.0025, HEAVY)),
    "FPL, shape 0.45, β a rate": ("fpl", _fpl(1, HEAVY)),
    "Exp3": ("exp3", _exp3(470)),
}
MIXUP: Options = {"mixup": 1.0}
ABLATIONS: dict[str, Options] = {  # of Trust
    "All parts": {},
    "No pseudo-labels": {"guess_weight": 0.0},
    "No smoothing": {"assume_noise": True},
    "Loss weights in place of selection": {"focus": 0.0},
}
# For notebook 09: a method, and options that add to its tuned ones. A discount of 0.95 keeps the rewards of
# 20 epochs, against 100 on average without it, so the pressure is five times the tuned one.
VARIANTS: dict[str, tuple[str, Options]] = {
    "Agreement": ("agreement", {}),
    **{
        f"Agreement sampler, {name} reward": ("agreement", {"reward": name})
        for name in ("margin", "variance", "entropy", "loss")
    },
    "FPL": ("fpl", {}),
    "FPL, agreement reward": ("fpl", {"reward": "agreement"}),
    "FPL, discounted": ("fpl", {"discount": 0.95, "pressure": 50}),
    "Exp3": ("exp3", {}),
    "Exp3, discounted": ("exp3", {"discount": 0.95, "pressure": 250}),
    "Exp3-IX": ("exp3", {"variant": "ix", "max_reward": 0.25}),  # no variance of probabilities is larger
    "Uniform": ("uniform", {}),
    "Oracle": ("oracle", {}),
}
HARD_CASES: dict[str, Options] = {
    "30% pair noise": {"noise": 0.3, "noise_kind": "pair"},
    "Imbalanced, clean": {"noise": 0.0, "imbalance": 10.0},
    "Imbalanced, 20% noise": {"noise": 0.2, "imbalance": 10.0},
}

"""Adversarial bandits that select m of d arms in each round.

`ReferenceExp3` and `ReferenceFPL` are the reference implementations. `Exp3` and `FPL` sample from the same
distributions with numba kernels.
"""

from banditlib.bandits.exp3 import Exp3, ReferenceExp3
from banditlib.bandits.fpl import ReferenceFPL
from banditlib.bandits.fpl_fast import FPL
from banditlib.bandits.interface import Bandit, Draw
from banditlib.bandits.perturbations import Perturbation

__all__ = ["FPL", "Bandit", "Draw", "Exp3", "Perturbation", "ReferenceExp3", "ReferenceFPL"]

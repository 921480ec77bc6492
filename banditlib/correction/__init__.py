"""Active label correction: query selection, and a classifier that learns from noisy and verified labels."""

from banditlib.correction.corrector import LabelCorrector
from banditlib.correction.strategies import STRATEGIES

__all__ = ["STRATEGIES", "LabelCorrector"]

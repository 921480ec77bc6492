"""Batch samplers for PyTorch that learn from the logits of the batches they draw."""

from banditlib.samplers.agreement import AgreementSampler
from banditlib.samplers.base import Sampler
from banditlib.samplers.baselines import ActiveBiasSampler, UniformSampler
from banditlib.samplers.exp3 import Exp3Sampler
from banditlib.samplers.fpl import FPLSampler
from banditlib.samplers.indexed import Indexed
from banditlib.samplers.loss import Advice
from banditlib.samplers.trust import TrustSampler

__all__ = [
    "ActiveBiasSampler",
    "Advice",
    "AgreementSampler",
    "Exp3Sampler",
    "FPLSampler",
    "Indexed",
    "Sampler",
    "TrustSampler",
    "UniformSampler",
]

"""Learning from noisy labels: adaptive batch samplers and active label correction."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from banditlib.audit.loading import load_dataset as load_dataset
    from banditlib.audit.search import find_suspects as find_suspects
    from banditlib.audit.session import Audit as Audit
    from banditlib.correction import LabelCorrector as LabelCorrector
    from banditlib.data.noise import add_label_noise as add_label_noise
    from banditlib.errors import InputError as InputError
    from banditlib.experiments.tables import load_runs as load_runs
    from banditlib.models.densenet import DenseNet40 as DenseNet40
    from banditlib.samplers import ActiveBiasSampler as ActiveBiasSampler
    from banditlib.samplers import AgreementSampler as AgreementSampler
    from banditlib.samplers import Exp3Sampler as Exp3Sampler
    from banditlib.samplers import FPLSampler as FPLSampler
    from banditlib.samplers import Indexed as Indexed
    from banditlib.samplers import Sampler as Sampler
    from banditlib.samplers import TrustSampler as TrustSampler
    from banditlib.samplers import UniformSampler as UniformSampler

__version__ = "0.3.0"

# Names load on first use: importing torch takes seconds, and label correction does not need it.
_MODULES = {
    "ActiveBiasSampler": "samplers",
    "AgreementSampler": "samplers",
    "Audit": "audit.session",
    "DenseNet40": "models.densenet",
    "Exp3Sampler": "samplers",
    "FPLSampler": "samplers",
    "Indexed": "samplers",
    "InputError": "errors",
    "LabelCorrector": "correction",
    "Sampler": "samplers",
    "TrustSampler": "samplers",
    "UniformSampler": "samplers",
    "add_label_noise": "data.noise",
    "find_suspects": "audit.search",
    "load_dataset": "audit.loading",
    "load_runs": "experiments.tables",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'banditlib' has no attribute {name!r}")
    return getattr(import_module(f"banditlib.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""DenseNet-40 against PyTorch layers: python benchmarks/densenet.py [cpu | float32 | cuda | resampling]"""

import sys
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from common import measure_in_turns, measure_seconds, report
from torch import nn

from banditlib.bandits import FPL, Perturbation, ReferenceFPL
from banditlib.data.augment import make_crop_and_flip
from banditlib.devices import autocast, has_bfloat16
from banditlib.experiments.execution import SAMPLERS
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.tasks import build_network
from banditlib.training import Trainer

PAPER = get_profile("paper")
torch.backends.cudnn.benchmark = True  # as for our own step


class ReferenceLayer(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.BatchNorm2d(width), nn.ReLU(True), nn.Conv2d(width, 12, 3, padding=1, bias=False))

    def forward(self, features):
        return torch.cat([features, super().forward(features)], 1)


def make_reference_network():
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False)]
    for width in (160, 304, 448):
        layers += [*map(ReferenceLayer, range(width - 144, width, 12)), nn.BatchNorm2d(width), nn.ReLU(True)]
        layers += [nn.Conv2d(width, width, 1, bias=False), nn.AvgPool2d(2)] if width < 448 else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(448, 10))


def make_baseline_step(device, calls, batch, mixed=False, layout=torch.contiguous_format, compiled=False):
    """A function that takes `calls` steps."""
    model = make_reference_network().to(device, memory_format=layout)
    images = torch.randn(batch, 3, 32, 32, device=device).to(memory_format=layout)
    labels = torch.arange(batch, device=device) % 10
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    mode = "reduce-overhead" if device.type == "cuda" else None  # replays CUDA graphs, as our step does
    forward = torch.compile(model, mode=mode) if compiled else model

    def run_steps():
        for _ in range(calls):
            optimizer.zero_grad()
            with autocast(device, mixed):
                loss = F.cross_entropy(forward(images), labels)
            loss.backward()
            optimizer.step()
        loss.item()

    return run_steps


def make_banditlib_step(device, calls, batch, method, mixed):
    """Through the whole training loop, with crops and the sampler."""
    size = batch * calls
    images, labels = torch.randint(256, (size, 32, 32, 3), dtype=torch.uint8), np.arange(size) % 10
    sampler = SAMPLERS[method](size, batch, epochs=200, **PAPER.options.get(method, {}))
    model = build_network("densenet40", 0)
    return Trainer(
        model,
        images,
        labels,
        sampler,
        replace(PAPER.base.recipe, mixed_precision=mixed),
        make_crop_and_flip(),
        device=str(device),
    ).train_epoch


def measure_steps(device, calls, batch=128, compiled=True, mixed=True):
    mixed, rows = mixed and has_bfloat16(device), []
    precision, fast = "bfloat16" if mixed else "float32", {"mixed": mixed, "layout": torch.channels_last}
    baselines = {"eager, float32": {}, f"{precision}, channels-last": fast}
    baselines |= {"eager, bfloat16": {"mixed": True}} if mixed else {}
    baselines |= {f"{precision}, channels-last, compiled": fast | {"compiled": True}} if compiled else {}
    steps = {
        f"banditlib, {method}": make_banditlib_step(device, calls, batch, method, mixed)
        for method in ("uniform", "fpl")
    }
    steps |= {
        name: make_baseline_step(device, calls, batch, **options) for name, options in baselines.items()
    }
    for name, seconds in measure_in_turns(steps).items():
        elapsed = 1000 * seconds / calls
        rows.append({"step": name, "ms": elapsed, "ratio": elapsed / rows[0]["ms"] if rows else 1.0})
    report(f"densenet_{device.type}_{precision}", rows, str(device))


def measure_resampling(device, calls, batch=128, arms=50_000):
    """The paper's overhead: the reference FPL's draw, beside an eager float32 step on the same device."""
    step, rows, options = make_baseline_step(device, calls, batch), [], PAPER.options["fpl"]
    frechet = Perturbation("frechet", options["shape"])
    # As in real runs, a batch holds some rarely drawn examples, so resampling goes on to its cap.
    weights = np.random.default_rng(0).uniform(0, frechet.compute_selection_threshold(arms, batch), arms)
    for _ in range(3):
        step_seconds = measure_seconds(step, repeats=1) / calls
        for cap in (500, 1000):
            arguments = {"eta": 1, "max_resamples": cap, "perturbation": frechet, "weights": weights}
            bandits = (
                ReferenceFPL(arms, batch, device=str(device), **arguments),
                FPL(arms, batch, **arguments),
            )
            reference, fast = (measure_seconds(bandit.draw, repeats=1, calls=calls) for bandit in bandits)
            rows.append({"M": cap, "step ms": 1000 * step_seconds, "% added": 100 * reference / step_seconds})
            rows[-1]["% added by the fast path"] = 100 * fast / step_seconds
    report(f"resampling_share_{device.type}", rows, str(device))


if __name__ == "__main__":
    part, cpu = sys.argv[1] if sys.argv[1:] else "cpu", torch.device("cpu")
    if part == "cuda":
        measure_resampling(torch.device("cuda"), calls=20)
        measure_steps(torch.device("cuda"), calls=50)
    elif part == "float32":  # as on a processor without bfloat16
        measure_steps(cpu, calls=1, compiled=False, mixed=False)
    else:
        {"cpu": measure_steps, "resampling": measure_resampling}[part](cpu, calls=1)

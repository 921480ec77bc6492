"""Time imports, data loading and notebooks: python benchmarks/interfaces.py"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from common import STORE, measure_seconds, report

import banditlib as bl
from banditlib import notebooks
from banditlib.data.cifar import load_cifar10
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.store import Store
from banditlib.models.small import ConvNet
from banditlib.models.stem import PatchStem
from banditlib.training import predict


def time_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_at_scale(scale, directory):
    """More runs are made by storing the same records again under other seeds."""
    for record in STORE.find(get_profile("cpu").grid(seeds=[0])):
        for seed in range(scale):
            Store(directory / "cpu").save(replace(record, settings=record.settings | {"seed": seed}))
    images, features = load_cifar10("train", 1000 * scale)[0], torch.randn(10_000 * scale, 4, 4, 64).half()
    return {
        "Load 5,000 images": time_call(load_cifar10, "train", 5000 * scale),
        "First layer, 1,000 images": time_call(lambda: PatchStem(images).compute_views(images)),
        "Evaluate 10,000 images": measure_seconds(lambda: predict(ConvNet(), features)),
        "load_runs, 30 records": measure_seconds(lambda: bl.load_runs("cpu", directory), repeats=1),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        baseline, tenfold = (measure_at_scale(scale, Path(directory, str(scale))) for scale in (1, 10))
        rows = [
            {"operation": name, "seconds": baseline[name], "at ten times": tenfold[name]} for name in baseline
        ]
        for code in ("import banditlib", "import torch", "from banditlib import TrustSampler"):
            rows.append(
                {"operation": code, "seconds": time_call(subprocess.run, [sys.executable, "-c", code])}
            )
        for source in sorted(notebooks.DIRECTORY.glob("0[1-9]_*.ipynb")):
            elapsed = time_call(notebooks.execute, source, {}, f"{directory}/out.ipynb")
            rows.append({"operation": f"Notebook {source.stem}", "seconds": elapsed})
    report("interfaces", rows)

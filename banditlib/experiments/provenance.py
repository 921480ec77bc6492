"""The code, hardware and libraries that produced a result, without host names or paths."""

import os
import platform
import re
import shutil
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from banditlib.data.sources import compute_digest
from banditlib.devices import has_bfloat16

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("banditlib", "numba", "numpy", "scikit-learn", "scipy", "torch")


def get_provenance(device: str) -> dict[str, Any]:
    """Describe this process. The commit is that of the first call, since imported code does not change."""
    return _describe_software() | {
        "hardware": describe_hardware(device),
        "device": device.partition(":")[0],
        "bfloat16": has_bfloat16(torch.device(device)),
    }


def describe_hardware(device: str) -> str:
    if device.startswith("cuda"):
        return f"{_describe_processor()}, {torch.cuda.get_device_name(device)}"
    return _describe_processor()


@cache
def _describe_software() -> dict[str, Any]:
    # An installed copy may be inside an unrelated repository, whose commit does not describe it.
    is_tracked = shutil.which("git") and _run_git("ls-files", "__init__.py")
    versions = {name: item.version for name in _LIBRARIES for item in [*distributions(name=name)][:1]}
    return {
        "commit": _run_git("rev-parse", "HEAD") if is_tracked else None,
        "dirty": bool(_run_git("status", "--porcelain", "--", ".")) if is_tracked else None,
        # Matches a copy of the package without git history to a commit.
        "source": compute_digest(*(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))),
        "versions": {"python": platform.python_version()} | versions,
    }


def _run_git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", os.fspath(_PACKAGE), *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@cache
def _describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE))
    if not {"model name", "cpu family", "model"} <= fields.keys():
        return platform.machine()
    # Virtual machines give several generations one name.
    return f"{fields['model name'].strip()} (family {fields['cpu family']}, model {fields['model']})"

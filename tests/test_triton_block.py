"""The Triton block without a GPU. test_cuda.py runs it on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from banditlib.models import triton_block, triton_kernels  # noqa: E402

MIN_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere, per program


def run_check(name, cases, **environment):
    command = [sys.executable, Path(__file__).with_name("triton_checks.py"), name, json.dumps(cases)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def test_outputs_gradients_and_running_statistics_match_float64_in_the_interpreter():
    # Batch size, channels, side and pooling window: partial pixel tiles and channel tiles at every side.
    cases = [(1, 4, 32, 2), (5, 8, 16, 2), (3, 60, 8, 8), (7, 16, 4, 4)]
    for errors in run_check("interpret", cases, TRITON_INTERPRET="1"):
        assert {"outputs", "evaluation", "inputs", "convs.0.weight", "norms.2.running_var"} <= errors.keys()
        assert {name: error for name, error in errors.items() if not error < 2e-5} == {}


def test_every_kernel_compiles_for_ampere_and_hopper_within_their_shared_memory():
    ampere, hopper = run_check("compile", [[80], [90]])
    functions = {
        name for name, value in vars(triton_kernels).items() if isinstance(value, triton.JITFunction)
    }
    assert ampere.keys() == hopper.keys() == {name for name in functions if not name.startswith("_")}
    assert max(ampere.values()) <= MIN_SHARED_MEMORY and max(hopper.values()) <= 227 * 1024


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 16, 28, 28), (2, 2)),
        ((2, 16, 32, 16), (2, 2)),
        ((2, 16, 64, 64), (2, 2)),
        ((2, 304, 2, 2), (2, 2)),
        ((0, 16, 32, 32), (2, 2)),
        ((20_000, 16, 32, 32), (2, 2)),
    ],
)
def test_other_shapes_are_left_to_the_plain_layers(shape, window):
    assert not triton_block.is_supported(torch.Size(shape), window)

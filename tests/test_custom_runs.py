"""Custom data sets, networks, losses and samplers in the grid."""

import importlib
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import banditlib as bl
from banditlib import plots
from banditlib.experiments.grid import run_grid
from banditlib.experiments.job import Context
from banditlib.experiments.own import OwnData
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.runs import TrainingRun
from banditlib.experiments.store import Store, compute_job_key
from banditlib.experiments.stored import stored_runs
from banditlib.experiments.verify import verify
from banditlib.recipe import Recipe

LABELS = np.arange(390) % 13
INPUTS = np.eye(13)[LABELS] + np.random.default_rng(0).normal(0, 0.2, (390, 13))
DATA = OwnData("blobs", INPUTS[:260], LABELS[:260], INPUTS[260:], LABELS[260:])


def make_network(class_count):
    return nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, class_count))


class StatefulLoss(nn.Module):
    def __init__(self, example_count, class_count, rate=0.3):
        super().__init__()
        self.rate = rate
        self.register_buffer("moving_average", torch.zeros(example_count, class_count))

    def forward(self, logits, targets, indices):
        self.moving_average[indices] = self.moving_average[indices].lerp(
            logits.softmax(1).detach(), self.rate
        )
        agreement = (self.moving_average[indices] * logits.softmax(1)).sum(1)
        return nn.functional.cross_entropy(logits, targets, reduction="none") - agreement


RUN = TrainingRun(DATA, 260, make_network, Recipe(12, 32), "custom", 0.2, loss=StatefulLoss)


def test_custom_run_trains_resumes_and_is_stored_with_its_names(tmp_path):
    context = Context(checkpoint=tmp_path / "run.checkpoint", deadline=0)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            RUN.run(context)
    store = Store(tmp_path / "custom")
    assert run_grid([RUN], store).trained
    (record,) = store.records()
    np.testing.assert_equal(RUN.run(replace(context, deadline=None)), record.arrays)
    assert record.arrays["class_errors"].shape == (13,) and record.arrays["test_error"][-1] < 20
    assert (
        record.arrays["train_loss"][-1]
        < replace(RUN, loss=None, method="uniform").run(Context())["train_loss"][-1]
    )
    row = bl.load_runs("custom", tmp_path).iloc[0]
    assert [*row[["dataset", "network", "loss"]]] == ["own:blobs", "make_network", "StatefulLoss"]
    with pytest.raises(bl.InputError, match="own:blobs, StatefulLoss"):
        verify(record)


def test_edited_code_or_data_changes_the_key():
    def make_scaled_loss(factor):
        return lambda logits, targets, indices: factor * logits[:, 0]

    class Edited(StatefulLoss):
        def forward(self, *batch):
            return 2 * super().forward(*batch)

    Edited.__qualname__ = "StatefulLoss"
    losses = [StatefulLoss, Edited, partial(StatefulLoss, rate=0.5), make_scaled_loss(1), make_scaled_loss(2)]
    assert len({compute_job_key(replace(RUN, loss=loss)) for loss in losses}) == len(losses)
    assert compute_job_key(replace(RUN, loss=make_scaled_loss(1))) == compute_job_key(
        replace(RUN, loss=make_scaled_loss(1))
    )
    other = OwnData("blobs", INPUTS[:260] * 2, *DATA.arrays[1:])
    assert replace(RUN, dataset=other).fingerprint() != RUN.fingerprint()


MODULE = """
import functools, numpy as np, torch
import custom_helpers
WEIGHTS, TABLE, ARRAY, TENSOR = [1, 2], {"a": 3}, np.zeros(2000), torch.zeros(2000)
first, second = lambda x: x + 4, lambda x: x + 5
def scale(x, *, factor=6): return x * factor
class Base:
    _rates = [7]
    @staticmethod
    def shift(x): return x - 8
class Custom(Base): pass
@torch.no_grad()
def wrapped(x): return x + 9
def compute(logits, targets, indices, array, function):
    total = sum(weight * 10 for weight in WEIGHTS) + TABLE["a"] + TENSOR.sum()  # comment
    return total + scale(first(logits)) + Custom.shift(wrapped(logits)) + custom_helpers.offset()
loss = functools.partial(compute, array=ARRAY, function=scale)
"""
EDITS = [(text, text + "5") for text in ("1, 2", ": 3", "+ 4", "=6", "[7", "- 8", "+ 9", "* 10")]
EDITS += [("first(", "second("), ("x * f", "x / f")]
EDITS += [("\nloss =", f"\n{name}[1000] = 1\nloss =") for name in ("ARRAY", "TENSOR")]


def test_every_value_that_custom_code_refers_to_is_part_of_the_key(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load_loss(source=MODULE, offset=0):
        (tmp_path / "custom_helpers.py").write_text(f"def offset(): return {offset}")
        (tmp_path / "custom_loss.py").write_text(source)
        for name in ("custom_helpers", "custom_loss"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return importlib.import_module("custom_loss").loss

    def compute_key(loss):
        return compute_job_key(get_profile("quick").run("custom", 0.4, loss=loss))

    keys = [compute_key(load_loss(MODULE.replace(*edit))) for edit in EDITS] + [
        compute_key(load_loss(offset=1))
    ]
    stale = load_loss(MODULE.replace("x * f", "x + f"))
    original = compute_key(load_loss())
    assert len({original, compute_key(stale), *keys}) == len(keys) + 2
    assert compute_key(load_loss(MODULE.replace("# comment", "# edited"))) == original
    code = "import custom_loss; from banditlib.experiments import profiles, store\n"
    code += "run = profiles.get_profile('quick').run('custom', 0.4, loss=custom_loss.loss)\n"
    code += "print(store.compute_job_key(run))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == original


def test_value_changed_after_run_creation_raises(tmp_path):
    factors = [1.0]
    run = replace(RUN, loss=lambda logits, *_: factors[0] * logits[:, 0])
    factors[0] = 2.0
    with pytest.raises(bl.InputError, match="has changed since"):
        run_grid([run], Store(tmp_path))


def test_reward_functions_and_data_sets_with_equal_names_get_separate_records(tmp_path, capsys):
    observed = bl.add_label_noise(LABELS[:260], 0.4).labels
    noisy = OwnData("blobs", INPUTS[:260], observed, *DATA.arrays[2:], true_labels=LABELS[:260])
    base = replace(RUN, loss=None, noise=0.0, dataset=noisy, method="uniform")
    jobs = [base, replace(base, dataset=DATA), replace(base, method="oracle")]
    for reward in (lambda indices, logits, labels: indices % 2, lambda indices, logits, labels: indices < 0):
        jobs.append(replace(base, method="agreement", options={"reward": reward}))
    assert len(run_grid(jobs[1:], Store(tmp_path / "custom")).trained) == 4
    assert (
        len(stored_runs(jobs, "custom", tmp_path)) == 4 and "1 of 5 runs are not" in capsys.readouterr().out
    )
    run_grid(jobs, Store(tmp_path / "custom"))
    runs = stored_runs(jobs, "custom", tmp_path)
    assert set(runs["Labels"]) == {"Observed labels"}
    assert runs["late_mislabeled"][:3].tolist() == pytest.approx([40, 0, 0], abs=5)
    assert [arrays["draws"][::2].sum() < 600 for arrays in runs["arrays"][3:]] == [True, False]


def test_a_subclass_of_a_sampler_gets_its_tuned_options():
    class Variant(bl.FPLSampler):
        pass

    profile = get_profile("cpu")
    assert profile.run("Variant", 0.4, sampler=Variant).options == profile.options["fpl"]
    assert "pressure" not in profile.run("fpl", 0.4, options={"eta": 1}).options


def test_custom_methods_get_distinct_colours():
    palette = plots.by_method(pd.DataFrame({"method": ["fpl", *"abcdefghijkl"]}))["palette"]
    assert len(set(palette.values())) == 13


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: OwnData("d", INPUTS, LABELS[1:], INPUTS, LABELS), "one integer label"),
        (lambda: OwnData("d", INPUTS * np.nan, LABELS, INPUTS, LABELS), "finite"),
        (lambda: OwnData("d", INPUTS, LABELS, INPUTS[:5], LABELS[:5]), "each class from 0 to 12"),
        (lambda: replace(RUN, network="mlp"), "one from a function"),
        (lambda: replace(RUN, network=make_network(13)), "got a Sequential"),
        (lambda: replace(RUN, method="oracle", noise=0), "true_labels"),
        (lambda: replace(RUN, loss=partial(make_network, threading.Lock())), "refers to a lock"),
        (lambda: replace(RUN, noise="worse_label"), "CIFAR-10 only"),
        (lambda: replace(RUN, loss=lambda logits, *_: logits.mean()).run(Context()), "for each example"),
    ],
)
def test_invalid_custom_parts_raise(function, message):
    with pytest.raises(bl.InputError, match=message):
        function()

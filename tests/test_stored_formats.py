"""Files that an earlier release wrote still open. Never regenerate a fixture: add one for each new format.

Sampler state is in test_samplers.py.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import banditlib as bl
from banditlib.audit import Audit
from banditlib.experiments.job import Context
from banditlib.experiments.profiles import PROFILES
from banditlib.experiments.store import Store
from banditlib.recipe import Recipe

FIXTURES = Path(__file__).with_name("fixtures")
FEATURES = np.array([[k % 2 * 4 + k % 5, k % 3] for k in range(40)], float)
LABELS = ["ab"[k % 2 ^ (k % 7 == 0)] for k in range(40)]
RUN = PROFILES["quick"].run("trust", 0.4, size=128, recipe=Recipe(4, 32))


def table(directory):
    rows = [
        f"{x},{y},{label}"
        for (x, y), label in zip(FEATURES + np.arange(40)[:, None] / 8, LABELS, strict=True)
    ]
    (directory / "table.csv").write_text("\n".join(["width,height,label", *rows]))
    return bl.load_dataset(directory / "table.csv")


def test_corrector_state_of_format_1():
    corrector = bl.LabelCorrector.load(FIXTURES / "corrector-format-1.npz", FEATURES)
    assert corrector.pending.tolist() == [8, 27, 35]
    assert corrector.noise_rates == pytest.approx(np.array([[7 / 9, 2 / 9], [0, 1]]))
    assert corrector.predict_proba(FEATURES[:2])[:, 0] == pytest.approx([0.998, 0.442], abs=1e-3)
    assert set(range(40)) - set(corrector.ask(40)) == {29, 11, 28, 17, 12, 4, 2, 3, 38, 8, 27, 35}


def test_checkpoint_of_format_1(tmp_path):
    checkpoint = Path(shutil.copy(FIXTURES / "checkpoint-format-1.pt", tmp_path))
    with pytest.raises(TimeoutError, match="after epoch 2"):  # it contains the first
        RUN.run(Context(checkpoint=checkpoint, deadline=0))
    losses = RUN.run(Context(checkpoint=checkpoint))["train_loss"]
    assert losses[0] == torch.load(FIXTURES / "checkpoint-format-1.pt")["recorder"]["train_loss"].item()
    # Its own release went on to these, with Trust's batches in another order.
    assert losses[1:] == pytest.approx([2.2809, 2.2475, 2.2412], abs=5e-3)


def test_run_records_of_format_1():
    directory = FIXTURES / "records-format-1"
    runs = bl.load_runs("cpu", directory)
    assert runs[["method", "noise", "epochs"]].to_numpy().tolist() == [["fpl", 0.5, 60], ["trust", 0.2, 60]]
    assert runs["last_error"].tolist() == pytest.approx([51.64, 29.59])
    assert len(bl.load_runs("cpu", directory, per_epoch=True)) == 120
    for path, record in zip(
        sorted(directory.rglob("*.npz")), Store(directory / "cpu").records(), strict=True
    ):
        with np.load(path) as stored:
            np.testing.assert_equal(record.arrays, {k: stored[k] for k in stored if k != "__metadata__"})


def test_audit_answers_of_format_1(tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(FIXTURES / "answers-format-1.jsonl", tmp_path / "out/answers.jsonl")
    assert Audit(table(tmp_path), tmp_path / "out").answers.current() == ({0: 0, 7: 1, 3: 1}, 0)

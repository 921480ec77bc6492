import gc
import weakref
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

import banditlib as bl
from banditlib.devices import AsyncLogitQueue, CapturedStep
from banditlib.experiments import catalogue, profiles
from banditlib.experiments.correction import METHODS as METHODS_OF_CORRECTION
from banditlib.experiments.correction import CorrectionRun
from banditlib.experiments.execution import load_noisy_task, train
from banditlib.experiments.grid import run_grid
from banditlib.experiments.job import Context
from banditlib.experiments.runs import METHODS
from banditlib.experiments.store import Store
from banditlib.experiments.tasks import build_network, load_task
from banditlib.experiments.verify import compare, verify
from banditlib.files import CHECKOUT
from banditlib.training import Recipe, Trainer

SHORT = replace(
    profiles.PROFILES["quick"], base=replace(profiles.PROFILES["quick"].base, recipe=Recipe(8, 64))
)


def test_methods_under_one_seed_share_noise_and_initial_weights():
    labels = [
        load_noisy_task(SHORT.run(method, 0.4, seed))[1]
        for method, seed in [("fpl", 0), ("exp3", 0), ("fpl", 1)]
    ]
    weights = [build_network("mlp", seed)[0].weight for seed in (0, 0, 1)]
    assert np.array_equal(*labels[:2]) and not np.array_equal(*labels[1:])
    assert torch.equal(*weights[:2]) and not torch.equal(*weights[1:])


@pytest.mark.parametrize("method", [*METHODS, "oracle"])
def test_a_run_stopped_after_every_epoch_gives_the_same_record(method, tmp_path):
    run, context = SHORT.run(method, 0.4), Context(checkpoint=tmp_path / "run.checkpoint", deadline=0)
    for _ in range(7):
        with pytest.raises(TimeoutError):
            run.run(context)
    np.testing.assert_equal(run.run(context), run.run(Context()))


def test_a_corrupt_checkpoint_is_named_and_ignored(tmp_path, caplog):
    (tmp_path / "run.checkpoint").write_bytes(b"half a file")
    run = SHORT.run("uniform", 0.4)
    np.testing.assert_equal(run.run(Context(checkpoint=tmp_path / "run.checkpoint")), run.run(Context()))
    assert "run.checkpoint is corrupt" in caplog.text


def test_the_record_counts_draws_and_the_oracle_takes_no_wrong_label():
    arrays = SHORT.run("oracle", 0.4).run(Context())
    assert arrays["draws"].sum() == 8 * 19 * 64 and not arrays["draws"][arrays["mislabeled"]].any()
    assert arrays["early_draws"].sum() == arrays["late_draws"].sum() == 49 * 64


def test_the_learning_rate_falls_twice():
    task, labels = load_noisy_task(SHORT.base)
    sampler = bl.UniformSampler(100, 1, epochs=1)
    trainer, rates = (
        Trainer(
            build_network("mlp", 0), task.inputs[:100], labels[:100], sampler, Recipe(1, 1, "adam", 0.01)
        ),
        [],
    )
    trainer.train_epoch(lambda *_: rates.append(trainer.optimizer.param_groups[0]["lr"]))
    assert rates == pytest.approx([0.01] * 51 + [0.001] * 26 + [0.0001] * 23)


@pytest.mark.filterwarnings("ignore:some logits")
def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="diverged"):
        replace(SHORT.run("fpl", 0.4), recipe=Recipe(8, 64, learning_rate=1e6)).run(Context())


def test_feedback_may_lag_a_step_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("banditlib.training.AsyncLogitQueue", lambda lag: AsyncLogitQueue(1))
    _, trainer, recorder = train(SHORT.run("trust", 0.2), Context())
    assert trainer.sampler.draws.sum() == 8 * 19 * 64 and recorder.arrays["test_error"][-1] < 15


class Backwards(bl.UniformSampler):
    def order(self, rng):
        return np.resize(np.arange(self.size)[::-1], len(self) * self.batch_size)


def test_a_users_sampler_joins_a_grid_and_load_runs(tmp_path):
    run_grid(
        [SHORT.run("backwards", 0.2, sampler=Backwards), SHORT.run("fpl", 0.2)], Store(tmp_path / "quick")
    )
    runs, epochs = bl.load_runs("quick", tmp_path), bl.load_runs("quick", tmp_path, per_epoch=True)
    assert (
        runs["method"].tolist() == ["backwards", "fpl"] and (runs["best_error"] <= runs["last_error"]).all()
    )
    assert epochs.query("epoch == 8")["test_error"].tolist() == runs["last_error"].tolist()
    with pytest.raises(bl.InputError, match="no training runs"):
        bl.load_runs("paper", tmp_path)


def test_verify_detects_a_changed_record(tmp_path):
    run_grid([SHORT.run("fpl", 0.2)], store := Store(tmp_path))
    (record,) = store.records()
    assert verify(record)[0]
    changed = replace(record, arrays=record.arrays | {"test_error": record.arrays["test_error"] + 3})
    assert not verify(changed)[0]


@pytest.mark.parametrize("name", ["cpu", "full", "densenet"])
def test_verify_takes_no_stored_run_for_another_methods(name):
    records = filter(None, Store(CHECKOUT / "results" / name).find(profiles.get_profile(name).grid()))
    pairs = [
        (first, second)
        for first, second in permutations(records, 2)
        if all(first.settings[key] == second.settings[key] for key in ("noise", "seed"))
    ]
    if not pairs:
        pytest.skip("no runs are stored")
    assert [(a.name, b.name) for a, b in pairs if compare(a.arrays, b.arrays)[0]] == []


def test_verify_distinguishes_label_correction_methods():
    runs = [CorrectionRun("a1a", method).shared() for method in METHODS_OF_CORRECTION]
    records = Store(CHECKOUT / "results/cpu").find(runs)
    assert not any(compare(a.arrays, b.arrays)[0] for a, b in permutations(records, 2))


def test_verify_allows_for_other_rounding():
    run = SHORT.run("active_bias", 0.4)
    nudged = replace(run, recipe=replace(run.recipe, learning_rate=0.1001))
    agrees, message = compare(nudged.run(Context()), run.run(Context()))
    assert agrees and "identical" not in message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "cifar100"}, "no data set 'cifar100'; choose digits, cifar10"),
        ({"network": "densenet40"}, "takes the network mlp or one"),
        ({"size": 5000}, "has 1,796 examples"),
    ],
)
def test_an_inconsistent_run_raises(changes, message):
    with pytest.raises(bl.InputError, match=message):
        SHORT.run("fpl", 0.4, **changes)


def test_held_out_examples_are_neither_trained_on_nor_test_examples():
    tuning, final = load_task("digits", 1200, "mlp", True), load_task("digits", 1200, "mlp")
    assert torch.equal(torch.cat([tuning.inputs, tuning.test_inputs]), final.inputs)
    assert len(tuning.test_labels) == 120


def test_editing_a_profile_does_not_affect_other_callers():
    profiles.get_profile("full").options["fpl"]["pressure"] = -1
    assert all(profiles.get_profile(name).options["fpl"]["pressure"] > 0 for name in ("cpu", "full"))


def test_a_captured_step_is_freed_with_its_trainer(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    trainer = train(SHORT.run("uniform", 0), Context()).trainer
    trainer._graph = CapturedStep(trainer._step, trainer.optimizer, torch.device("cuda"))
    step = weakref.ref(trainer._graph)
    gc.disable()
    try:
        del trainer
        assert step() is None
    finally:
        gc.enable()


def test_the_paper_profile_is_the_papers_grid():
    runs = catalogue.list_experiments("paper")["main"]
    assert len(runs) == 5 * 6 * 5 and {(run.network, run.size, run.recipe.epochs) for run in runs} == {
        ("densenet40", 50_000, 200)
    }


def test_mixup_in_the_recipe_mixes_inputs_and_labels_alike():
    calls = []

    def loss(logits, targets, indices):
        calls.append((logits.detach(), targets, indices))
        return logits.sum(1)

    model = torch.nn.Linear(8, 8, bias=False)
    torch.nn.init.eye_(model.weight)
    recipe, sampler = Recipe(3, 8, learning_rate=0, mixup=1.0), bl.UniformSampler(8, epochs=3)
    Trainer(model, np.eye(8, dtype=np.float32), np.arange(8), sampler, recipe, criterion=loss).fit()
    for inputs, targets, indices in calls:
        torch.testing.assert_close(inputs, targets)
        assert inputs.argmax(1).tolist() == indices.tolist() and inputs.max() < 1
    assert len(calls) == 3

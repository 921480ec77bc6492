import copy
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import BATCH, CLASSES, SIZE, make_blobs, make_model, make_sampler, round_trip, train
from torch.utils.data import DataLoader

import banditlib as bl

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLER_CLASSES = [bl.FPLSampler, bl.TrustSampler, bl.AgreementSampler]


def record_batches(sampler_class):
    sampler, batches = make_sampler(sampler_class), []
    loss = sampler.loss
    sampler.loss = lambda indices, *args, **options: (
        batches.append(indices.tolist()) or loss(indices, *args, **options)
    )
    return sampler, batches


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
@pytest.mark.parametrize(("stop", "workers"), [(9, 0), (9, 2), (14, 2), (16, 2)])
def test_a_stateful_loader_resumes_like_the_uninterrupted_run(sampler_class, stop, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def run(model, state=None, stop=24):
        sampler, batches = make_sampler(sampler_class), []
        loader = stateful.StatefulDataLoader(
            bl.Indexed(make_blobs()), batch_sampler=sampler, num_workers=workers
        )
        loader.load_state_dict(state or {})
        while True:
            for indices, (inputs, labels) in loader:
                sampler.loss(indices, model(inputs), labels)
                batches.append(indices.tolist())
                if len(batches) == stop:
                    return batches, sampler.draws + sampler.weights, round_trip(loader.state_dict())

    whole, draws, _ = run(model := make_model())
    first, _, state = run(model, stop=stop)
    rest, resumed_draws, _ = run(model, state, 24 - stop)
    assert first + rest == whole and np.array_equal(resumed_draws, draws)


def fit_lightning(sampler, directory, step=8, workers=0, checkpoint=None, **options):
    lightning = pytest.importorskip("lightning.pytorch")
    from banditlib.integrations.lightning import SamplerCallback

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            indices, (inputs, labels) = batch
            return sampler.loss(indices, self.model(inputs), labels)

        def test_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    when = {"every_n_train_steps": step} if step else {}  # otherwise after each epoch
    saver = lightning.callbacks.ModelCheckpoint(directory, "{step}", save_top_k=-1, **when)
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [SamplerCallback(sampler), saver]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=callbacks, **options)
    loader = DataLoader(bl.Indexed(make_blobs()), batch_sampler=sampler, num_workers=workers)
    trainer.fit(Classifier(), loader, ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
@pytest.mark.parametrize(("step", "workers"), [(19, 0), (24, 0), (19, 2)])
def test_lightning_trains_and_resumes_like_a_plain_loop(sampler_class, step, workers, tmp_path):
    (sampler, whole), (resumed, rest) = record_batches(sampler_class), record_batches(sampler_class)
    fit_lightning(sampler, tmp_path, step, workers)
    assert whole == train(make_sampler(sampler_class), make_model(), 4, workers)
    fit_lightning(resumed, tmp_path, step, workers, tmp_path / f"step={step}.ckpt")
    assert rest == whole[step:]


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
@pytest.mark.parametrize(("every", "step", "workers"), [(None, 10, 0), (None, 10, 2), (5, 10, 0), (7, 7, 2)])
def test_lightning_resumes_limited_epochs(sampler_class, every, step, workers, tmp_path):
    (sampler, whole), (resumed, rest) = record_batches(sampler_class), record_batches(sampler_class)
    fit_lightning(sampler, tmp_path, every, workers, limit_train_batches=5)
    fit_lightning(resumed, tmp_path, every, workers, tmp_path / f"step={step}.ckpt", limit_train_batches=5)
    assert len(whole) == 20 and rest == whole[step:]


def test_testing_an_earlier_checkpoint_does_not_change_the_sampler(tmp_path):
    trainer = fit_lightning(sampler := make_sampler(bl.TrustSampler), tmp_path)
    trainer.test(dataloaders=DataLoader(make_blobs(), 50), ckpt_path=tmp_path / "step=8.ckpt", verbose=False)
    assert sampler.draws.sum() == 32 * BATCH


def test_the_state_returns_from_forked_processes(tmp_path):
    pytest.importorskip("lightning")
    code = """
import os, socket, sys
os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
from test_frameworks import *
sampler = make_sampler(bl.TrustSampler)
fit_lightning(sampler, sys.argv[1], strategy="ddp_fork", devices=2, use_distributed_sampler=False)
assert sampler.suspects()["draws"].sum() == 32 * BATCH
"""  # in a process of its own, which has run no autograd before it forks
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parent, check=True, timeout=200)


def test_the_manuals_lightning_example_runs_in_spawned_processes(tmp_path):
    pytest.importorskip("lightning")
    page = (Path(__file__).parents[1] / "docs/samplers.md").read_text("utf-8")
    example = re.search(r"```python\n(import lightning.*?)```", page, re.DOTALL)[1]
    definitions, main = example.split("sampler = bl.")
    main = main.replace("max_epochs=2", "max_epochs=2, strategy='ddp_spawn', devices=2, accelerator='cpu'")
    script = f"""import os, socket, torch, banditlib as bl
from torch.utils.data import DataLoader, TensorDataset
os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
dataset = TensorDataset(torch.eye(64).repeat(2, 1), torch.arange(128) % 10)
{definitions}
if __name__ == "__main__":
{textwrap.indent(f"sampler = bl.{main}assert sampler.draws.sum() == 256", "    ")}
"""
    (tmp_path / "example.py").write_text(script)
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=200)


def test_a_streaming_data_set_is_refused_with_its_cause(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([])

    trainer = make_hugging_face_trainer(
        make_sampler(bl.TrustSampler), tmp_path, own={"train_dataset": Stream()}, max_steps=2
    )
    with pytest.raises(bl.InputError, match="needs __len__"):
        trainer.train()


def make_hugging_face_trainer(sampler, directory, model=None, label="label", own=None, **arguments):
    """A `SamplerTrainer`, by default for a tiny BERT. `own` contains its other options."""
    transformers = pytest.importorskip("transformers")
    from banditlib.integrations.transformers import SamplerTrainer

    items = [
        {"input_ids": (x * 2 + 8).long().clamp(0, 19), label: int(y), "text": "unused"}
        for x, y in make_blobs()
    ]
    arguments = {"num_train_epochs": 4, "learning_rate": 0.01, "save_strategy": "no"} | arguments
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(directory), **arguments, **quiet)
    options = {"train_dataset": items, "eval_dataset": items[:8]} | (own or {})
    model = None if "model_init" in options else model or make_tiny_bert()
    return SamplerTrainer(model, arguments, sampler=sampler, **options)


def make_tiny_bert():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}  # the Trainer's own randomness
    return BertForSequenceClassification(BertConfig(vocab_size=20, num_labels=CLASSES, **sizes))


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
@pytest.mark.parametrize(("step", "accumulate"), [(19, 1), (24, 1), (7, 3)])
def test_the_hugging_face_trainer_evaluates_and_resumes(sampler_class, step, accumulate, tmp_path):
    def fit(checkpoint=None):
        sampler, batches = record_batches(sampler_class)
        saving = {"save_strategy": "steps", "save_steps": step, "eval_strategy": "epoch"}
        trainer = make_hugging_face_trainer(
            sampler, tmp_path, gradient_accumulation_steps=accumulate, **saving
        )
        trainer.train(checkpoint)
        return batches, sampler, trainer.model.state_dict()

    whole, sampler, weights = fit()
    assert len(whole) == 32 and sampler.draws.sum() == 32 * BATCH
    resumed, _, resumed_weights = fit(str(tmp_path / f"checkpoint-{step}"))
    assert resumed == whole[step if accumulate == 1 else 19 :]
    torch.testing.assert_close(resumed_weights, weights)


class Linear(torch.nn.Linear):
    """Returns a tuple, and has its own name for the labels."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, CLASSES)

    def forward(self, input_ids, grade=None):
        logits = super().forward((input_ids - 8) / 2)
        return (logits,) if grade is None else (F.cross_entropy(logits, grade), logits)


class LinearWithLabels(Linear):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids, labels)


def summed_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs[0], labels, reduction="sum") / num_items_in_batch


PLAIN_SGD = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant", "learning_rate": 0.2}


@pytest.mark.parametrize("sampler_class", [bl.UniformSampler, bl.ActiveBiasSampler])
def test_accumulation_and_a_users_loss_take_steps_of_the_right_size(sampler_class, tmp_path):
    def weights(function):
        own, steps = {"compute_loss_func": function}, {"gradient_accumulation_steps": 4} | PLAIN_SGD
        make_hugging_face_trainer(
            make_sampler(sampler_class), tmp_path, model := LinearWithLabels(), own=own, **steps
        ).train()
        return model.weight

    model, sampler = Linear(), make_sampler(sampler_class)
    inputs, labels = make_blobs().tensors
    for step, indices in enumerate(batch for _ in range(4) for batch in sampler):
        logits = model((inputs[indices] * 2 + 8).long().clamp(0, 19))[0]
        (sampler.loss(indices, logits, labels[indices]) / 4).backward()
        if step % 4 == 3:
            for parameter in model.parameters():
                parameter.data, parameter.grad = parameter.data - 0.2 * parameter.grad, None
    torch.testing.assert_close(weights(None), model.weight)
    torch.testing.assert_close(weights(summed_loss), model.weight)
    assert torch.equal(weights(lambda *args, **count: 0 * summed_loss(*args, **count)), Linear().weight)


def test_a_users_loss_gets_trusts_targets(tmp_path):
    given = []

    def spy(outputs, labels, num_items_in_batch):
        given.append((outputs[0].argmax(1) == labels).float().mean())
        return summed_loss(outputs, labels, num_items_in_batch)

    own, sampler = (
        {"compute_loss_func": spy},
        bl.TrustSampler(SIZE, BATCH, epochs=10, focus=0, assume_noise=True),
    )
    make_hugging_face_trainer(
        sampler, tmp_path, LinearWithLabels(), own=own, num_train_epochs=10, **PLAIN_SGD
    ).train()
    assert np.mean(given[-16:]) > 0.78  # only 70% of the given labels are right


def test_other_label_names_tuple_outputs_and_loader_arguments(tmp_path):
    loading = {
        "dataloader_num_workers": 1,
        "dataloader_prefetch_factor": 5,
        "dataloader_persistent_workers": True,
    }
    sampler = make_sampler(bl.TrustSampler)
    trainer = make_hugging_face_trainer(
        sampler, tmp_path, Linear(), "grade", label_names=["grade"], **loading
    )
    loader = trainer.get_train_dataloader()
    assert (loader.prefetch_factor, loader.persistent_workers) == (5, True)
    trainer.train()
    assert sampler.draws.sum() == 32 * BATCH


def test_model_init_resets_the_statistics_and_keeps_confirmed_labels(tmp_path):
    sampler = make_sampler(bl.TrustSampler)
    trainer = make_hugging_face_trainer(
        sampler, tmp_path, own={"model_init": lambda: LinearWithLabels()}, **PLAIN_SGD
    )
    trainer.train()
    first = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), first)
    sampler.confirm([3])
    trainer.train()
    assert sampler.draws.sum() == 32 * BATCH and sampler.confirmed[3]


def test_arguments_that_cannot_apply_are_not_ignored_silently(tmp_path):
    with pytest.raises(bl.InputError, match="auto_find_batch_size"):
        make_hugging_face_trainer(make_sampler(bl.TrustSampler), tmp_path, auto_find_batch_size=True)
    with pytest.warns(UserWarning, match="the sampler's 20 applies"):
        make_hugging_face_trainer(make_sampler(bl.TrustSampler), tmp_path, per_device_train_batch_size=64)

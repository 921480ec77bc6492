"""Skipped without a GPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from loops import BATCH, CLASSES, SAMPLERS, SIZE
from test_bandits import assert_same_distribution, make_fpl_pair

from banditlib import training
from banditlib.bandits import ReferenceFPL
from banditlib.data.augment import make_crop_and_flip
from banditlib.experiments.execution import SAMPLERS as BY_NAME
from banditlib.experiments.job import Context
from banditlib.experiments.profiles import PROFILES
from banditlib.experiments.tasks import build_network, use_seed
from banditlib.models import densenet
from banditlib.models.densenet import DenseNet40, has_triton_blocks
from banditlib.training import Recipe, Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def enable_triton(monkeypatch):
    monkeypatch.setattr(densenet, "USE_TRITON", True)


def test_the_reference_fpl_on_the_gpu_matches_the_fast_path():
    fast, _ = make_fpl_pair("skewed", 900, 64)
    options = {"eta": 1, "max_resamples": fast.max_resamples, "weights": fast.weights}
    assert_same_distribution(fast, ReferenceFPL(900, 64, device="cuda", **options))


@pytest.mark.parametrize("sampler_class", SAMPLERS)
def test_samplers_take_half_precision_logits_on_the_gpu(sampler_class):
    sampler = sampler_class(SIZE, BATCH, epochs=5)
    for _ in range(5):
        for batch in sampler:
            indices = torch.tensor(batch, device="cuda")
            logits = torch.randn(BATCH, CLASSES, device="cuda").half().requires_grad_()
            sampler.loss(indices, logits, indices % CLASSES).backward()
            assert logits.grad.isfinite().all()
    assert sampler.draws.sum() == 5 * len(sampler) * BATCH


@pytest.mark.parametrize("compile_from", [0, np.inf], ids=["compiled", "plain"])
def test_captured_steps_equal_those_on_the_cpu(compile_from, monkeypatch):
    monkeypatch.setattr(training, "COMPILE_FROM_STEPS", compile_from)
    run = PROFILES["quick"].run("uniform", 0.2)
    run = replace(run, recipe=replace(run.recipe, epochs=2))
    on_cpu, on_gpu = (run.run(Context(device)) for device in ("cpu", "cuda"))
    assert on_gpu["train_loss"] == pytest.approx(on_cpu["train_loss"], rel=0.01)
    assert np.array_equal(on_gpu["draws"], on_cpu["draws"])


@pytest.mark.parametrize("method", ["active_bias", "fpl", "agreement", "trust"])
def test_a_run_stops_resumes_and_learns(method, tmp_path):
    run, context = PROFILES["quick"].run(method, 0.2), Context("cuda", tmp_path / "checkpoint")
    with pytest.raises(TimeoutError):
        run.run(replace(context, deadline=0))
    assert run.run(context)["test_error"][-1] < 15


@pytest.mark.parametrize("mixup", [0.0, 1.0])
def test_captured_adam_steps_equal_eager_steps(mixup):
    inputs, labels = torch.randn(330, 64), np.arange(330) % 10

    def train(captured):
        recipe = Recipe(4, 33, "adam", 1e-3, mixup=mixup)
        sampler, model = BY_NAME["active_bias"](330, 33, epochs=4), build_network("mlp", 0)
        return Trainer(model, inputs, labels, sampler, recipe, device="cuda", captured=captured).fit()

    assert train(True) == pytest.approx(train(False), rel=1e-4)


def test_dropout_on_the_gpu_follows_the_seed():
    def draw_mask(seed):
        with use_seed(seed, "cuda"):
            return torch.dropout(torch.ones(100, device="cuda"), 0.5, True).tolist()

    assert draw_mask(1) == draw_mask(1) != draw_mask(2)


@pytest.mark.parametrize(("batch_size", "side"), [(128, 32), (37, 32), (128, 16), (5, 16)])
def test_triton_blocks_are_as_accurate_as_plain_layers_in_bfloat16(batch_size, side):
    if not has_triton_blocks(torch.device("cuda")):
        pytest.skip("needs Triton and an Ampere or later GPU")
    from triton_checks import compute_relative_errors, compute_results, randomise_norms

    torch.manual_seed(0)
    plain = randomise_norms(DenseNet40(fused=False)).to("cuda", memory_format=torch.channels_last)
    fused, images = DenseNet40().cuda(), torch.randn(batch_size, 3, side, side, device="cuda")
    fused.load_state_dict(plain.state_dict())
    expected = compute_results(copy.deepcopy(plain).double(), images.double())
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        errors, limits = (
            compute_relative_errors(compute_results(m, images), expected) for m in (fused, plain)
        )
    assert errors["outputs"] != limits["outputs"], "the Triton blocks did not run"
    assert {name: error for name, error in errors.items() if not error < 2 * limits[name] + 0.01} == {}
    assert np.mean(list(errors.values())) < 1.2 * np.mean(list(limits.values()))


@pytest.mark.parametrize(("side", "dtype"), [(32, torch.float16), (24, torch.bfloat16)])
def test_other_inputs_take_the_plain_layers(side, dtype):
    plain, fused = DenseNet40(fused=False).cuda(), DenseNet40().cuda()
    fused.load_state_dict(plain.state_dict())
    images = torch.randn(4, 3, side, side, device="cuda")
    with torch.autocast("cuda", dtype):
        assert torch.equal(fused(images), plain(images))


@pytest.mark.parametrize("path", ["triton", "plain", "compiled"])
def test_densenet_learns_in_mixed_precision(path, monkeypatch):
    monkeypatch.setattr(densenet, "USE_TRITON", path == "triton")
    monkeypatch.setattr(training, "COMPILE_FROM_STEPS", 0 if path == "compiled" else np.inf)
    labels = np.arange(256) % 10
    images = (torch.randint(50, (256, 32, 32, 3)) + 20 * torch.tensor(labels)[:, None, None, None]).byte()
    recipe, sampler = Recipe(30, mixed_precision=True), BY_NAME["fpl"](256, epochs=30, pressure=1)
    losses = Trainer(
        build_network("densenet40", 0), images, labels, sampler, recipe, make_crop_and_flip(), device="cuda"
    ).fit()
    assert losses[-1] < losses[0] / 2

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import banditlib as bl
from banditlib.models.small import ConvNet
from banditlib.models.stem import PatchStem, make_stem_crops


def compute_reference_logits(model, images):
    """Compute DenseNet with eager layers and concatenation, on the parameters of `model`."""
    features = model.stem(images)
    for block, transition in zip(model.blocks, [*model.transitions, None], strict=True):
        for norm, conv in zip(block.norms, block.convs, strict=False):
            features = torch.cat([features, conv(F.relu(norm(features)))], 1)
        features = F.relu(block.norms[-1](features))
        if transition:
            features = F.avg_pool2d(transition(features), 2)
    return model.head(features.mean((2, 3)))


def test_densenet_has_the_published_parameter_count():
    assert sum(parameter.numel() for parameter in bl.DenseNet40().parameters()) == 1_019_722


@pytest.mark.parametrize(
    ("shape", "thread_count"), [((4, 3, 32, 32), 1), ((3, 3, 16, 24), 2), ((4, 3, 21, 30), 2)]
)
def test_fused_densenet_matches_reference(shape, thread_count):
    torch.manual_seed(0)
    model = bl.DenseNet40().to(memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, std=0.3)
    reference, images, labels = copy.deepcopy(model).double(), torch.randn(shape), torch.arange(shape[0])
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    logits = model(images)
    F.cross_entropy(logits, labels).backward()
    assert torch.get_num_threads() == thread_count
    torch.set_num_threads(original_thread_count)
    expected = compute_reference_logits(reference, images.double())
    F.cross_entropy(expected, labels).backward()

    torch.testing.assert_close(logits, expected.float(), atol=1e-4, rtol=1e-4)
    for actual, expected in zip(model.buffers(), reference.buffers(), strict=True):
        torch.testing.assert_close(actual, expected.to(actual.dtype), atol=1e-4, rtol=1e-4)
    # Rounding can change the sign of a ReLU's input, which changes adjacent gradients by about 1%.
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    errors = [((fused.grad - eager.grad).norm() / eager.grad.norm()).item() for fused, eager in pairs]
    assert np.max(errors) < 0.05 and np.median(errors) < 0.002
    expected = compute_reference_logits(reference.eval(), images.double()).float()
    for is_grad_enabled in (True, False):
        with torch.set_grad_enabled(is_grad_enabled):
            torch.testing.assert_close(model.eval()(images), expected, atol=1e-3, rtol=1e-3)


def test_fused_bfloat16_gradients_are_as_accurate_as_eager_ones(monkeypatch):
    monkeypatch.setattr("banditlib.models.cpu_block.has_bfloat16", lambda device: True)
    torch.manual_seed(0)
    model, images = bl.DenseNet40(), torch.randn(8, 3, 8, 8)

    def compute_gradient(forward, mixed_precision):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed_precision):
            loss = F.cross_entropy(forward(images).float(), torch.arange(8))
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*model.parameters()])])

    float32 = compute_gradient(model, False)
    fused, eager = (
        compute_gradient(forward, True) for forward in (model, lambda x: compute_reference_logits(model, x))
    )
    assert 1e-3 * float32.norm() < (fused - float32).norm() < 1.3 * (eager - float32).norm()


def test_densenet_exports_in_eval_mode():
    model, (first, second) = bl.DenseNet40().eval(), torch.randn(2, 1, 3, 8, 8)
    with torch.no_grad():
        exported = torch.export.export(model, (first,)).module()
        torch.testing.assert_close(exported(second), model(second), atol=1e-4, rtol=1e-3)


def test_eager_layers_compile_as_one_graph_on_other_devices():
    model = bl.DenseNet40().to("meta")
    block, features = model.blocks[0], torch.empty(2, 16, 8, 8, device="meta")
    compiled = torch.compile(
        lambda x: model.transitions[0](block(x, (2, 2))), backend="eager", fullgraph=True
    )
    assert compiled(features).shape == (2, 160, 4, 4)


def test_convnet_forward_equals_its_sequential_layers():
    model, feature_maps = ConvNet(width=2), torch.randn(5, 64, 4, 4)
    torch.testing.assert_close(model(feature_maps), nn.Sequential(*model)(feature_maps), atol=1e-4, rtol=1e-4)


def test_stem_views_equal_those_of_shifted_and_flipped_images():
    images = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    stem, crops = PatchStem(images), make_stem_crops()
    views = stem.compute_views(images)

    def get_view(view_index):
        return crops(views, torch.arange(20), torch.full((20,), view_index)).float()

    torch.testing.assert_close(
        get_view(crops.identity_view), stem.compute_centre_view(images).float(), atol=0.02, rtol=0
    )
    torch.testing.assert_close(
        get_view(crops.identity_view + 9),
        stem.compute_centre_view(images[:, :, ::-1].copy()).float(),
        atol=0.02,
        rtol=0,
    )
    torch.testing.assert_close(
        get_view(crops.identity_view + 1),
        stem.compute_centre_view(np.roll(images, -2, 2)).float(),
        atol=0.02,
        rtol=0,
    )


def test_stem_output_is_finite_on_constant_images():
    images = np.zeros((3, 32, 32, 3), np.uint8)
    assert PatchStem(images).compute_views(images).isfinite().all()

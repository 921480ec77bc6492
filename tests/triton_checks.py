"""Checks of the Triton block that need no GPU. test_triton_block.py runs each in a process of its own,
because Triton chooses between its interpreter and its compiler at import."""

import copy
import json
import sys
from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from banditlib.models import densenet, triton_block


def randomise_norms(model):
    """Give every norm its own affine parameters and running statistics."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                nn.init.normal_(tensor, std=0.3)
    return model


def compute_results(module, inputs, *arguments):
    """The outputs in both modes, every gradient and every buffer, by name."""
    inputs = inputs.detach().requires_grad_()
    outputs = module.train()(inputs, *arguments)
    upstream = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    outputs.backward(upstream.to(outputs))
    with torch.no_grad():
        evaluation = module.eval()(inputs, *arguments)
    results = {"outputs": outputs.detach(), "evaluation": evaluation, "inputs": inputs.grad}
    return results | {name: p.grad for name, p in module.named_parameters()} | dict(module.named_buffers())


def compute_relative_errors(actual, expected):
    differences = {name: actual[name].double() - values.double() for name, values in expected.items()}
    return {name: (d.norm() / expected[name].double().norm()).item() for name, d in differences.items()}


def interpret(batch_size, channel_count, side, window):
    """Relative errors of a two-layer block in float32 against plain layers in float64."""
    triton_block.get_device_limits = lambda device: (2, False)
    torch.manual_seed(0)
    block = randomise_norms(densenet.DenseBlock(channel_count, True, layer_count=2))
    inputs = torch.randn(batch_size, channel_count, side, side) + 0.5
    assert triton_block.is_supported(inputs.shape, (window, window))
    expected = compute_results(copy.deepcopy(block).double(), inputs.double(), (window, window))
    return compute_relative_errors(compute_results(block, inputs, (window, window)), expected)


def compile_kernels(capability):
    """The shared memory, in bytes, of each kernel that the three blocks of a training step launch."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton_block.get_device_limits = lambda device: (132, capability >= 90)
    shared_memory = {}

    def compile_only(function, grid):
        def launch(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            assert kernel.asm["cubin"]
            shared_memory[kernel.name] = max(kernel.metadata.shared, shared_memory.get(kernel.name, 0))

        return launch

    triton.JITFunction.__getitem__ = compile_only
    for channel_count, side, window in ((16, 32, 2), (160, 16, 2), (304, 8, 8)):
        inputs = torch.empty(128, channel_count, side, side, dtype=torch.bfloat16, requires_grad=True)
        outputs = densenet.DenseBlock(channel_count, True, layer_count=1)(inputs, (window, window))
        outputs.backward(torch.empty_like(outputs))
    return shared_memory


if __name__ == "__main__":
    densenet._select_backend = lambda features, window: triton_block.apply_block
    check = {"interpret": interpret, "compile": compile_kernels}[sys.argv[1]]
    print(json.dumps([check(*arguments) for arguments in json.loads(sys.argv[2])]))

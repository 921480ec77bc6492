"""DenseNet-40 with growth rate 12 (Huang et al., 2017), without bottlenecks or compression."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from banditlib.devices import HAS_TRITON
from banditlib.models import cpu_block

FIRST_CHANNELS, GROWTH, LAYERS = 16, 12, 12
USE_TRITON = os.environ.get("BANDITLIB_TRITON") == "1"  # opt-in, as the kernels have not yet run on a GPU


class DenseNet40(nn.Module):
    """Maps images [n, 3, height, width] to logits [n, classes]; 1,019,722 parameters for 10 classes.

    Parameters
    ----------
    classes : int, default 10
        The number of logits.
    fused : bool, default True
        Whether the dense blocks use fused kernels, which give the same outputs and first derivatives faster.
        They apply on a CPU. With the environment variable BANDITLIB_TRITON=1 they also apply on an Ampere or
        later GPU, under bfloat16 autocast and to images of 32 × 32 or 16 × 16. Otherwise the blocks run as
        plain PyTorch layers. Checkpoints are the same either way.

    Examples
    --------
    >>> DenseNet40(classes=10)(torch.zeros(2, 3, 16, 16)).shape
    torch.Size([2, 10])
    """

    def __init__(self, classes: int = 10, fused: bool = True) -> None:
        super().__init__()
        widths = [FIRST_CHANNELS + block * GROWTH * LAYERS for block in range(4)]
        self.fused = fused
        self.stem = nn.Conv2d(3, FIRST_CHANNELS, 3, padding=1, bias=False)
        self.blocks = nn.ModuleList(DenseBlock(width, fused) for width in widths[:3])
        self.transitions = nn.ModuleList(Transition(width, width, 1, bias=False) for width in widths[1:3])
        self.head = nn.Linear(widths[3], classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stem(images)
        for block, transition in zip(self.blocks, self.transitions, strict=False):
            # Averaging commutes with a 1 × 1 convolution, which then has a quarter of the pixels.
            features = transition(block(features, (2, 2)))
        return self.head(self.blocks[-1](features, features.shape[2:]).flatten(1))


class Transition(nn.Conv2d):
    """A 1 × 1 convolution that keeps the channel-major memory layout of the Triton blocks."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if not features.is_cuda or not (channel_major := features.transpose(0, 1)).is_contiguous():
            return super().forward(features)
        return (self.weight.flatten(1) @ channel_major.flatten(1)).view_as(channel_major).transpose(0, 1)


class DenseBlock(nn.Module):
    """Layers of normalisation, ReLU and convolution, then normalisation, ReLU and average pooling."""

    def __init__(self, input_channels: int, fused: bool, layer_count: int = LAYERS) -> None:
        super().__init__()
        widths = range(input_channels, input_channels + GROWTH * layer_count + 1, GROWTH)
        self.fused = fused
        self.norms: Any = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.convs = nn.ModuleList(
            nn.Conv2d(width, GROWTH, 3, padding=1, bias=False) for width in widths[:-1]
        )

    def forward(self, features: torch.Tensor, window: tuple[int, int]) -> torch.Tensor:
        if self.fused and (backend := _select_backend(features, window)) and self._has_standard_layers():
            if all(norm.training for norm in self.norms):
                return torch.compiler.disable(self._train_fused)(backend, features, window)
            is_recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
            if not is_recorded and not any(norm.training for norm in self.norms):
                return self._evaluate_fused(backend, features, window)
        for norm, conv in zip(self.norms, self.convs, strict=False):
            features = torch.cat([features, conv(norm(features).relu_())], 1)
        return F.avg_pool2d(self.norms[-1](features).relu_(), window)

    def _has_standard_layers(self) -> bool:
        """Replaced, converted or individually configured layers need the plain implementation."""
        last = self.norms[-1]
        return (
            all(type(norm) is nn.BatchNorm2d and norm.track_running_stats for norm in self.norms)
            and all(last.momentum and (n.momentum, n.eps) == (last.momentum, last.eps) for n in self.norms)
            and all(type(conv) is nn.Conv2d and conv.bias is None for conv in self.convs)
            and all(parameter.dtype == torch.float32 for parameter in self.parameters())
        )

    def _train_fused(self, backend: Callable, features: torch.Tensor, window: tuple[int, int]) -> Any:
        norms, pixel_count = self.norms, features[:, 0].numel()
        parameters = self._interleave([norm.weight for norm in norms], [norm.bias for norm in norms])
        pooled, mean, variance = backend(features, window, norms[-1].eps, parameters)
        unbiased_variance = variance * (pixel_count / (pixel_count - 1))
        running = [*(norm.running_mean for norm in norms), *(norm.running_var for norm in norms)]
        current = [values[: norm.num_features] for values in (mean, unbiased_variance) for norm in norms]
        torch._foreach_lerp_(running, current, norms[-1].momentum)
        torch._foreach_add_([norm.num_batches_tracked for norm in norms], 1)
        return pooled

    def _evaluate_fused(self, backend: Callable, features: torch.Tensor, window: tuple[int, int]) -> Any:
        """Folds each norm's own running statistics into its scale and shift."""
        norms = self.norms
        variances = torch._foreach_add([norm.running_var for norm in norms], norms[-1].eps)
        scales = torch._foreach_mul([norm.weight for norm in norms], torch._foreach_rsqrt(variances))
        means = [norm.running_mean for norm in norms]
        shifts = torch._foreach_addcmul([norm.bias for norm in norms], scales, means, -1)
        return backend(features, window, None, self._interleave(scales, shifts))[0]

    def _interleave(self, scales: Any, shifts: Any) -> list[Any]:
        layers = zip(scales, shifts, (conv.weight for conv in self.convs), strict=False)
        return [*(tensor for layer in layers for tensor in layer), scales[-1], shifts[-1]]


def has_triton_blocks(device: torch.device) -> bool:
    """Whether the Triton blocks are enabled, and `device` is an NVIDIA GPU with bfloat16 tensor cores."""
    is_available = USE_TRITON and HAS_TRITON and device.type == "cuda" and not torch.version.hip
    return is_available and torch.cuda.get_device_capability(device) >= (8, 0)


def _select_backend(features: torch.Tensor, window: tuple[int, int]) -> Callable | None:
    """The fused implementation for these inputs, if there is one."""
    if features.is_cpu:
        return cpu_block.apply_block
    if not has_triton_blocks(features.device) or features.dtype != torch.bfloat16:
        return None
    if torch.are_deterministic_algorithms_enabled():  # the order of atomic additions varies between runs
        return None
    from banditlib.models import triton_block

    return triton_block.apply_block if triton_block.is_supported(features.shape, window) else None

"""A dense block on a CUDA device, in Triton. A step is bound by memory traffic, which this minimises.

- All feature maps share one [channel, pixel] buffer, so nothing is concatenated.
- Every norm sees the same batch statistics of a channel. The kernel that writes it accumulates them once.
- One matrix product gives a layer's 9 × 12 taps, which fills the tensor cores; a second kernel adds them.
- One backward kernel per layer computes its input, weight and norm gradients from one read of its input.
- Normalisation's backward pass is linear in G, the gradient of a normalised channel x̂, so it runs once per
  channel: dx = (G - mean(G) - x̂ mean(G x̂)) / σ.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable
from triton import cdiv

from banditlib.models import triton_kernels as kernels

GROWTH, TAP_ROWS = kernels.GROWTH.value, kernels.TAP_ROWS.value
PADDED_ROWS, MAX_CHANNELS = kernels.PADDED_ROWS.value, kernels.MAX_CHANNELS.value


class Tile(NamedTuple):
    """The work and the resources of one program of a kernel."""

    pixels: int
    warps: int
    channels: int = 1
    stages: int = 1
    programs_per_multiprocessor: int = 1


# By the smallest pixel count that they serve. benchmarks/tune_kernels.py measures the candidates.
TILES = {
    65_536: {
        "multiply": Tile(128, 4, 32, 3),
        "backward": Tile(64, 4, 64, 2, 2),
        "sum": Tile(1024, 4),
        "shift": Tile(1024, 4),
        "map": Tile(2048, 4),
    },
    16_384: {
        "multiply": Tile(128, 4, 32, 3),
        "backward": Tile(64, 4, 64, 2, 2),
        "sum": Tile(1024, 4),
        "shift": Tile(1024, 4),
        "map": Tile(2048, 4),
    },
    0: {
        "multiply": Tile(64, 4, 64, 3),
        "backward": Tile(64, 4, 64, 2, 2),
        "sum": Tile(1024, 4),
        "shift": Tile(1024, 4),
        "map": Tile(2048, 4),
    },
}


def is_supported(shape: torch.Size, window: tuple[int, int]) -> bool:
    """Whether the kernels handle inputs of `shape`: their tiles are powers of two, their offsets int32."""
    batch_size, channel_count, height, width = shape
    return (
        height == width in (4, 8, 16, 32)
        and tuple(window) in ((2, 2), (height, width))
        and channel_count % 4 == 0
        and 0 < batch_size * height * width * MAX_CHANNELS < 2**31
    )


def apply_block(
    features: torch.Tensor, window: tuple[int, int], eps: float | None, parameters: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same as `cpu_block.apply_block`, in the dtype of `features`. The output is channel-major."""
    with torch.cuda.device_of(features):
        pooled, moments = _Block.apply(features, window[0], eps, *parameters)
    mean, mean_square = moments / features[:, 0].numel()
    return pooled, mean, torch.addcmul(mean_square, mean, mean, value=-1).relu_()


def get_device_limits(device: torch.device) -> tuple[int, bool]:
    """The multiprocessor count, and whether a launch can overlap the previous kernel (Hopper and later)."""
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.major >= 9


class _Launcher:
    """Chooses each kernel's grid and tile for a batch of `pixel_count` pixels."""

    def __init__(self, pixel_count: int, device: torch.device) -> None:
        self.pixel_count = pixel_count
        self.tiles = next(tiles for min_pixels, tiles in TILES.items() if pixel_count >= min_pixels)
        self.multiprocessor_count, overlap = get_device_limits(device)
        self.options = {"OVERLAP": overlap, "launch_pdl": overlap}

    def launch_per_channel(self, kernel: Any, name: str, channel_count: int, *arguments: Any) -> None:
        tile = self.tiles[name]
        kernel[cdiv(self.pixel_count, tile.pixels), channel_count](
            *arguments, PIXELS=tile.pixels, num_warps=tile.warps, **self.options
        )

    def launch_multiply(self, *arguments: Any) -> None:
        tile = self.tiles["multiply"]
        kernels.multiply_taps[cdiv(self.pixel_count, tile.pixels),](
            *arguments,
            tile.channels,
            tile.pixels,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self.options,
        )

    def launch_backward(self, width: int, *arguments: Any) -> None:
        """One wave of programs, each of which accumulates its weight gradient over many pixel tiles."""
        tile = self.tiles["backward"]
        channel_tiles, pixel_tiles = cdiv(width, tile.channels), cdiv(self.pixel_count, tile.pixels)
        max_splits = max(tile.programs_per_multiprocessor * self.multiprocessor_count // channel_tiles, 1)
        kernels.backpropagate_layer[channel_tiles, cdiv(pixel_tiles, cdiv(pixel_tiles, max_splits))](
            *arguments, tile.channels, tile.pixels, tile.stages, num_warps=tile.warps, **self.options
        )


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, window: int, eps: float | None, *parameters: Any) -> Any:
        batch_size, input_channels, side, _ = inputs.shape
        gammas, betas, weights = parameters[0::3], parameters[1::3], parameters[2::3]
        pixel_count, channel_count = batch_size * side * side, len(gammas[-1])
        launcher = _Launcher(pixel_count, inputs.device)
        features = inputs.new_empty(channel_count, pixel_count)
        products = inputs.new_empty(TAP_ROWS, pixel_count)
        pooled = inputs.new_empty(channel_count, batch_size, side // window, side // window)
        packed = inputs.new_empty(len(weights), PADDED_ROWS, MAX_CHANNELS)
        moments = gammas[0].new_zeros(2, MAX_CHANNELS)
        # With zero moments and eps = 1, normalisation is the identity.
        statistics = (moments, 0.0, 1.0) if eps is None else (moments, 1 / pixel_count, eps)
        accumulated = torch.zeros_like(moments) if eps is None else moments

        by_tap = torch.cat([weight.permute(0, 2, 3, 1).flatten() for weight in weights])
        channel_major = inputs.transpose(0, 1).contiguous()
        kernels.pack_weights[PADDED_ROWS, len(weights)](by_tap, packed, input_channels, **launcher.options)
        launcher.launch_per_channel(
            kernels.copy_inputs, "map", input_channels, channel_major, features, accumulated, pixel_count
        )
        for weight, gamma, beta in zip(packed, gammas, betas, strict=False):
            width = len(gamma)
            launcher.launch_multiply(features, weight, gamma, beta, products, width, *statistics, pixel_count)
            launcher.launch_per_channel(
                kernels.sum_taps, "sum", GROWTH, products, features, accumulated, width, pixel_count, side
            )
        closing = features, gammas[-1], betas[-1], pooled, *statistics, pixel_count, side, window
        launcher.launch_per_channel(kernels.pool, "map", channel_count, *closing)

        ctx.save_for_backward(features, packed, moments, *parameters)
        ctx.settings = launcher, inputs.shape, window, eps
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return pooled.transpose(0, 1), moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_pooled: torch.Tensor, _: Any) -> Any:
        features, packed, moments, *parameters = ctx.saved_tensors
        launcher, (batch_size, input_channels, side, _), window, eps = ctx.settings
        channel_count, pixel_count = features.shape
        sizes = [moments.numel(), *(parameter.numel() for parameter in parameters)]
        moment_gradients, *gradients = moments.new_zeros(sum(sizes)).split(sizes)
        d_normalised = torch.empty_like(features)
        d_inputs = features.new_empty(input_channels, batch_size, side, side)
        plane_stride = 64 * cdiv(pixel_count + (batch_size + 1) * side, 64)
        shifted = features.new_zeros(3 * GROWTH, plane_stride)
        state = features, d_normalised, moment_gradients, moments, 1 / pixel_count, eps, pixel_count

        closing = d_pooled.transpose(0, 1).contiguous(), *parameters[-2:], *gradients[-2:]
        launcher.launch_per_channel(
            kernels.backpropagate_pool, "map", channel_count, *closing, *state, side, window
        )
        for layer in reversed(range(len(packed))):
            gamma, beta, _ = parameters[3 * layer : 3 * layer + 3]
            d_gamma, d_beta, d_weight = gradients[3 * layer : 3 * layer + 3]
            upstream = shifted, plane_stride, len(gamma)
            launcher.launch_per_channel(kernels.shift_gradient, "shift", GROWTH, *upstream, *state, side)
            launcher.launch_backward(
                len(gamma), *upstream, packed[layer], gamma, beta, d_gamma, d_beta, d_weight, *state, side
            )
        launcher.launch_per_channel(kernels.backpropagate_inputs, "map", input_channels, d_inputs, *state)
        gradients[2::3] = [flat.view(GROWTH, 3, 3, -1).permute(0, 3, 1, 2) for flat in gradients[2::3]]
        return d_inputs.transpose(0, 1), None, None, *gradients

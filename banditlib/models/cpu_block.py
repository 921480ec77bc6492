"""A dense block on the CPU, without concatenation.

Every layer of a block normalises the same earlier features by the same batch statistics. So each feature map
is normalised once, into one buffer, and a layer applies only its scale, shift and ReLU, to one cached chunk
at a time. Twelve output channels are too few for a fast convolution; one matrix product gives 9 × 12 taps,
and nine shifted sums complete it. Buffers are (chunk, channel, pixel), and a chunk contains whole images.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from banditlib.devices import has_bfloat16, limit_to_one_thread
from banditlib.models import cpu_kernels

CHUNK_PIXELS = 1024  # with a few hundred channels, about the size of a per-core cache


def apply_block(
    features: torch.Tensor, window: tuple[int, int], eps: float | None, parameters: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return a block's output, average-pooled over `window`, and its feature maps' means and variances.

    `parameters` contains each layer's scale, shift and 3 × 3 kernel in turn, then the final scale and shift.
    Without `eps` nothing is normalised, and there are no gradients.
    """
    is_bfloat16 = torch.is_autocast_enabled("cpu") and has_bfloat16(features.device)
    layout = _Layout(features.shape, window, np.int16 if is_bfloat16 else np.float32)
    return _Block.apply(features.float(), layout, eps, *parameters)


class _Layer(NamedTuple):
    scale: np.ndarray
    shift: np.ndarray
    kernel: Any  # (tap × output, input); None after the last layer


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, layout: "_Layout", eps: float | None, *tensors: Any) -> Any:
        *layers, final_layer = _unpack_layers(tensors, layout.dtype)
        new_features, channel_count = layout.to_chunks(features), len(final_layer.scale)
        chunk_count, _, pixel_count = new_features.shape
        buffer: np.ndarray = np.empty((chunk_count, channel_count, pixel_count), layout.dtype)
        mean, variance, inverse_std = (np.full(channel_count, value, "f4") for value in (0, 0, 1))
        with _open_thread_pool(chunk_count) as parallel_map:
            for layer in [None, *layers]:
                start = len(layer.scale) if layer else 0
                if layer:
                    new_features = np.empty((chunk_count, len(layer.kernel) // 9, pixel_count), "f4")
                    parallel_map(partial(_convolve_chunks, layout, buffer, layer, new_features))
                channels = slice(start, start + new_features.shape[1])
                if eps is not None:
                    m1, m2 = cpu_kernels.compute_moments(new_features, new_features, 0, new_features.shape[1])
                    mean[channels], variance[channels] = m1, np.maximum(m2 - m1**2, 0)
                    inverse_std[channels] = (variance[channels] + eps) ** -0.5
                cpu_kernels.normalise_features(
                    new_features, mean[channels], inverse_std[channels], buffer, start
                )
            pooled = np.empty((chunk_count, channel_count, layout.windows.shape[1]), "f4")
            parallel_map(partial(_pool_chunks, layout, buffer, final_layer, pooled))
        statistics = torch.from_numpy(mean), torch.from_numpy(variance)
        ctx.layout, ctx.inverse_std = layout, inverse_std
        ctx.save_for_backward(torch.from_numpy(buffer), *tensors)
        ctx.mark_non_differentiable(*statistics)
        return layout.to_images(pooled, layout.pooled_shape), *statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor, *_: torch.Tensor) -> tuple:
        layout, buffer = ctx.layout, ctx.saved_tensors[0].numpy()
        *layers, final_layer = _unpack_layers(ctx.saved_tensors[1:], layout.dtype)
        gradient, stop = np.empty(buffer.shape, "f4"), len(final_layer.scale)
        with _open_thread_pool(len(buffer)) as parallel_map:
            pooled = layout.to_chunks(grad_output)
            shard_sums = parallel_map(
                partial(_backpropagate_pooling, layout, buffer, final_layer, pooled, gradient)
            )
            gradients = [*torch.stack(shard_sums).sum(0)]
            for layer in reversed(layers):
                start = len(layer.scale)
                cpu_kernels.backpropagate_normalisation(gradient, buffer, ctx.inverse_std, start, stop)
                shard_sums = parallel_map(
                    partial(_backpropagate_convolution, layout, buffer, layer, gradient)
                )
                sums = torch.stack(shard_sums).sum(0)
                gradients[:0] = [sums[0], sums[1], sums[2:].view(3, 3, -1, start).permute(2, 3, 0, 1)]
                stop = start
        cpu_kernels.backpropagate_normalisation(gradient, buffer, ctx.inverse_std, 0, stop)
        return layout.to_images(gradient[:, :stop], layout.shape), None, None, *gradients


class _Layout:
    """`shape` is a chunk's image count, height and width. `dtype` is float32, or int16 for bfloat16."""

    def __init__(self, batch_shape: torch.Size, window: tuple[int, int], dtype: type) -> None:
        batch_size, _, height, width = batch_shape
        image_count = math.gcd(batch_size, max(1, CHUNK_PIXELS // (height * width)))
        self.dtype, self.shape = dtype, (image_count, height, width)
        self.pooled_shape = image_count, height // window[0], width // window[1]
        offsets = list(product((-1, 0, 1), repeat=2))
        _, row, column = np.indices(self.shape).reshape(3, -1)
        masks = [
            (row + y >= 0) & (row + y < height) & (column + x >= 0) & (column + x < width) for y, x in offsets
        ]
        # Each tap's offset in the flattened pixels, and the mask of the pixels that it reads within bounds.
        self.taps = np.array([y * width + x for y, x in offsets]), np.array(masks, np.float32)
        pixels = torch.arange(len(row)).view(self.shape)
        windows = pixels.unfold(1, window[0], window[0]).unfold(2, window[1], window[1])
        self.windows = np.ascontiguousarray(windows.reshape(-1, math.prod(window)).T, np.uint32)

    def to_chunks(self, images: torch.Tensor) -> np.ndarray:
        grouped = images.detach().unflatten(0, (-1, self.shape[0])).transpose(1, 2)
        return grouped.contiguous().flatten(2).numpy()

    def to_images(self, chunks: np.ndarray, shape: tuple[int, int, int]) -> torch.Tensor:
        return torch.from_numpy(chunks).unflatten(2, shape).transpose(1, 2).flatten(0, 1)


def _unpack_layers(parameters: Sequence[torch.Tensor], dtype: type) -> list[_Layer]:
    scales, shifts = ([tensor.detach().numpy() for tensor in parameters[k::3]] for k in (0, 1))
    kernels = [kernel.detach().permute(2, 3, 0, 1).flatten(0, 2).contiguous() for kernel in parameters[2::3]]
    kernels = [kernel.bfloat16().view(torch.int16) if dtype is np.int16 else kernel for kernel in kernels]
    return list(map(_Layer, scales, shifts, [*(kernel.numpy() for kernel in kernels), None]))


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor


def _bind_matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> Callable[[], Any]:
    """Return a function that computes `out = left @ right`. NumPy is faster, but has no bfloat16."""
    if out.dtype == np.float32:
        return partial(np.matmul, left, right, out)
    return partial(torch.mm, _to_tensor(left), _to_tensor(right), out=_to_tensor(out))


def _allocate_scratch(buffer: np.ndarray, layer: _Layer) -> list[np.ndarray]:
    """Allocate a chunk's activations and taps."""
    return [np.zeros((rows, buffer.shape[2]), buffer.dtype) for rows in layer.kernel.T.shape]


def _convolve_chunks(
    layout: _Layout, buffer: np.ndarray, layer: _Layer, output: np.ndarray, chunks: range
) -> None:
    activations, taps = _allocate_scratch(buffer, layer)
    compute_taps = _bind_matmul(layer.kernel, activations, taps)
    for n in chunks:
        cpu_kernels.apply_activation(buffer[n], layer.scale, layer.shift, activations)
        compute_taps()
        cpu_kernels.sum_taps(taps, *layout.taps, output[n])


def _backpropagate_convolution(
    layout: _Layout, buffer: np.ndarray, layer: _Layer, gradient: np.ndarray, chunks: range
) -> torch.Tensor:
    """Accumulate into `gradient`, and return the stacked gradients of the scale, shift and kernel."""
    (activations, taps), grad_chunk = _allocate_scratch(buffer, layer), np.empty_like(layer.kernel)
    compute_grad_kernel = _bind_matmul(taps, activations.T, grad_chunk)
    compute_grad_activations = _bind_matmul(layer.kernel.T.copy(), taps, activations)
    sums = torch.zeros(2 + len(taps), len(activations))
    outputs = slice(len(activations), len(activations) + len(taps) // 9)
    grad_affine, grad_kernel, grad_chunk_tensor = sums.numpy(), sums[2:], _to_tensor(grad_chunk)
    for n in chunks:
        cpu_kernels.backpropagate_taps(gradient[n, outputs], *layout.taps, taps)
        cpu_kernels.apply_activation(buffer[n], layer.scale, layer.shift, activations)
        compute_grad_kernel()
        grad_kernel += grad_chunk_tensor
        compute_grad_activations()
        cpu_kernels.backpropagate_activation(
            buffer[n], layer.scale, layer.shift, activations, gradient[n], grad_affine
        )
    return sums


def _pool_chunks(
    layout: _Layout, buffer: np.ndarray, layer: _Layer, output: np.ndarray, chunks: range
) -> None:
    activations = np.empty(buffer.shape[1:], "f4")
    for n in chunks:
        cpu_kernels.apply_activation(buffer[n], layer.scale, layer.shift, activations)
        cpu_kernels.pool_windows(activations, layout.windows, output[n])


def _backpropagate_pooling(
    layout: _Layout,
    buffer: np.ndarray,
    layer: _Layer,
    grad_output: np.ndarray,
    gradient: np.ndarray,
    chunks: range,
) -> torch.Tensor:
    """Initialise `gradient`, and return the gradients of the scale and the shift, stacked."""
    grad_activations, sums = np.zeros(buffer.shape[1:], "f4"), np.zeros((2, len(layer.scale)), "f4")
    for n in chunks:
        cpu_kernels.backpropagate_pooling(grad_output[n], layout.windows, grad_activations)
        gradient[n] = 0
        cpu_kernels.backpropagate_activation(
            buffer[n], layer.scale, layer.shift, grad_activations, gradient[n], sums
        )
    return torch.from_numpy(sums)


@contextmanager
def _open_thread_pool(chunk_count: int) -> Iterator[Callable[[Callable], list]]:
    """Yield a map that calls a function on one shard of the chunks per thread, with torch's thread count."""
    thread_count = torch.get_num_threads()
    shards = [range(first, chunk_count, thread_count) for first in range(thread_count)]
    # Between operations, torch's intra-op threads would busy-wait on the cores that this pool needs.
    with limit_to_one_thread(), ThreadPoolExecutor(thread_count) as pool:
        yield lambda function: list((pool.map if thread_count > 1 else map)(function, shards))

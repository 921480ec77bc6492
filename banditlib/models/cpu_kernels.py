"""The element-wise parts of a dense block, which must equal the eager layers of `densenet.DenseBlock`.

Each kernel takes one chunk of images, as arrays (channel, pixel). An int16 array stores bfloat16 numbers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int16
from numba.extending import overload

from banditlib.jit import kernel

vectorised_kernel = kernel(nogil=True, fastmath=True)


def _to_float32(stored: Any) -> Any:
    """Convert an array element to float32."""


def _to_storage(value: Any, array: np.ndarray) -> Any:
    """Round a float32 to the element type of `array`."""


@overload(_to_float32, strict=False)
def _overload_to_float32(stored: Any) -> Callable:
    if stored == int16:
        return lambda stored: np.int32(np.int32(stored) << 16).view(np.float32)
    return lambda stored: stored


@overload(_to_storage, strict=False)
def _overload_to_storage(value: Any, array: Any) -> Callable:
    if array.dtype == int16:  # bfloat16 is the upper half of float32
        return lambda value, array: np.int16(np.int32(np.float32(value).view(np.int32) + 0x8000) >> 16)
    return lambda value, array: value


@vectorised_kernel
def apply_activation(
    features: np.ndarray, scale: np.ndarray, shift: np.ndarray, activations: np.ndarray
) -> None:
    """Apply scale, shift and ReLU. Unlike `max`, the comparison propagates NaN."""
    for c in range(len(scale)):
        gain, bias = scale[c], shift[c]
        for p in range(activations.shape[1]):
            value = gain * _to_float32(features[c, p]) + bias
            activations[c, p] = _to_storage(np.float32(0) if value < 0 else value, activations)


@vectorised_kernel
def backpropagate_activation(
    features: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    grad_output: np.ndarray,
    grad_input: np.ndarray,
    grad_affine: np.ndarray,
) -> None:
    """Backpropagate `grad_output` through `apply_activation`, accumulating into the last two arguments."""
    for c in range(len(scale)):
        gain, bias, grad_scale, grad_shift = scale[c], shift[c], np.float32(0), np.float32(0)
        for p in range(features.shape[1]):
            feature = _to_float32(features[c, p])
            grad = _to_float32(grad_output[c, p]) * np.float32(gain * feature + bias > 0)
            grad_scale, grad_shift = grad_scale + grad * feature, grad_shift + grad
            grad_input[c, p] += gain * grad
        grad_affine[0, c] += grad_scale
        grad_affine[1, c] += grad_shift


@vectorised_kernel
def sum_taps(taps: np.ndarray, offsets: np.ndarray, masks: np.ndarray, output: np.ndarray) -> None:
    """Complete a 3 × 3 convolution: sum its nine taps, each shifted by its offset."""
    growth, pixel_count = output.shape
    output[:] = 0
    for t, offset in enumerate(offsets):
        a, b = max(0, -offset), min(pixel_count, pixel_count - offset)
        for o in range(growth):
            target, source, mask = output[o, a:b], taps[t * growth + o, a + offset :], masks[t, a:]
            for p in range(len(target)):
                target[p] += _to_float32(source[p]) * mask[p]


@vectorised_kernel
def backpropagate_taps(
    grad_output: np.ndarray, offsets: np.ndarray, masks: np.ndarray, taps: np.ndarray
) -> None:
    """Does not write the ends of `taps` that no pixel reads, which the caller must set to 0."""
    growth, pixel_count = grad_output.shape
    for t, offset in enumerate(offsets):
        a, b = max(0, -offset), min(pixel_count, pixel_count - offset)
        for o in range(growth):
            source, target, mask = grad_output[o, a:b], taps[t * growth + o, a + offset :], masks[t, a:]
            for p in range(len(source)):
                target[p] = _to_storage(source[p] * mask[p], taps)


@vectorised_kernel
def compute_moments(first: np.ndarray, second: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the means of `first` and of `first * second` over all chunks, for channels `start:stop`."""
    sums = np.zeros((2, stop - start))
    for n in range(len(first)):
        for c in range(start, stop):
            total, products, left, right = np.float32(0), np.float32(0), first[n, c], second[n, c]
            for p in range(len(left)):
                total, products = total + left[p], products + left[p] * _to_float32(right[p])
            sums[0, c - start] += total
            sums[1, c - start] += products
    return sums / (first.shape[0] * first.shape[2])


@vectorised_kernel
def normalise_features(
    features: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, buffer: np.ndarray, start: int
) -> None:
    """Write all chunks of `features`, normalised, into `buffer` from channel `start` on."""
    for n in range(len(features)):
        for c in range(features.shape[1]):
            source, target, centre, gain = features[n, c], buffer[n, start + c], mean[c], inverse_std[c]
            for p in range(len(source)):
                target[p] = _to_storage((source[p] - centre) * gain, buffer)


@vectorised_kernel
def backpropagate_normalisation(
    gradient: np.ndarray, buffer: np.ndarray, inverse_std: np.ndarray, start: int, stop: int
) -> None:
    """Backpropagate `gradient` through the batch normalisation of channels `start:stop`, in place."""
    means = compute_moments(gradient, buffer, start, stop).astype(np.float32)
    for n in range(len(gradient)):
        for c in range(start, stop):
            target, values, gain = gradient[n, c], buffer[n, c], inverse_std[c]
            mean, mean_product = means[0, c - start], means[1, c - start]
            for p in range(len(target)):
                target[p] = (target[p] - mean - mean_product * _to_float32(values[p])) * gain


@vectorised_kernel
def pool_windows(activations: np.ndarray, windows: np.ndarray, output: np.ndarray) -> None:
    """Average pooling. `windows[k, w]` is the k-th pixel of window w."""
    output[:] = 0
    weight = np.float32(1 / len(windows))
    for c in range(len(output)):
        source, target = activations[c], output[c]
        for pixels in windows:
            for w in range(len(target)):
                target[w] += weight * source[pixels[w]]


@vectorised_kernel
def backpropagate_pooling(grad_output: np.ndarray, windows: np.ndarray, grad_input: np.ndarray) -> None:
    """Does not write the pixels beyond the last window, which the caller must set to 0."""
    weight = np.float32(1 / len(windows))
    for c in range(len(grad_output)):
        source, target = grad_output[c], grad_input[c]
        for pixels in windows:
            for w in range(len(source)):
                target[pixels[w]] = weight * source[w]

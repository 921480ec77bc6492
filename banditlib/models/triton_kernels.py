"""The Triton kernels of `triton_block`, which describes the algorithm.

Feature maps are [channel, pixel], with pixel = (image * SIDE + row) * SIDE + column. Row `9 * output + tap`
of a layer's packed weights contains one tap of one output channel, and rows 108 to 127 are zero.
`moments` and `moment_gradients` are [2, MAX_CHANNELS]. Unannotated arguments are pointers or scalars.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

GROWTH = tl.constexpr(12)
TAP_ROWS = tl.constexpr(108)
PADDED_ROWS = tl.constexpr(128)
MAX_CHANNELS = tl.constexpr(512)


@triton.jit
def _wait_for_previous_kernel(OVERLAP: tl.constexpr):
    """With programmatic dependent launch, a kernel starts early and must wait before it accesses memory."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _get_pixel_tile(SIDE: tl.constexpr, PIXELS: tl.constexpr):
    """This program's image rows [rows, 1], counted over the whole batch, and their pixels [rows, SIDE]."""
    image_rows = tl.program_id(0) * (PIXELS // SIDE) + tl.arange(0, PIXELS // SIDE)[:, None]
    return image_rows, image_rows * SIDE + tl.arange(0, SIDE)[None, :]


@triton.jit
def _shift_columns(tile, OFFSET: tl.constexpr, SIDE: tl.constexpr):
    """result[row, column] = tile[row, column + OFFSET], with zero padding."""
    columns = tl.broadcast_to(tl.arange(0, SIDE)[None, :] + OFFSET, tile.shape)
    return tl.where((columns >= 0) & (columns < SIDE), tl.gather(tile, columns & (SIDE - 1), 1), 0.0)


@triton.jit
def _load_statistics(moments, channels, inverse_count, eps):
    """The mean and the reciprocal standard deviation."""
    mean = tl.load(moments + channels) * inverse_count
    variance = tl.load(moments + MAX_CHANNELS + channels) * inverse_count - mean * mean
    return mean, tl.rsqrt(tl.maximum(variance, 0.0) + eps)


@triton.jit
def _store_channel(features, moments, channel, pixels, values, pixel_count):
    """Write part of a feature map and accumulate its moments. `values` is zero past `pixel_count`."""
    values = values.to(features.dtype.element_ty)
    tl.store(features + channel * pixel_count + pixels, values, pixels < pixel_count)
    rounded = values.to(tl.float32)
    tl.atomic_add(moments + channel, tl.sum(rounded), sem="relaxed")
    tl.atomic_add(moments + MAX_CHANNELS + channel, tl.sum(rounded * rounded), sem="relaxed")


@triton.jit
def pack_weights(weights, packed, input_channels, OVERLAP: tl.constexpr):
    """Cast and pad the layers' concatenated [108, width] weights to [layer, PADDED_ROWS, MAX_CHANNELS]."""
    _wait_for_previous_kernel(OVERLAP)
    row, layer, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, MAX_CHANNELS)
    width = input_channels + layer * GROWTH
    start = TAP_ROWS * (layer * (input_channels + width - GROWTH) // 2) + row * width
    values = tl.load(weights + start + channels, channels < tl.where(row < TAP_ROWS, width, 0), 0.0)
    target = packed + (layer * PADDED_ROWS + row) * MAX_CHANNELS + channels
    tl.store(target, values.to(packed.dtype.element_ty))


@triton.jit
def copy_inputs(inputs, features, moments, pixel_count, PIXELS: tl.constexpr, OVERLAP: tl.constexpr):
    _wait_for_previous_kernel(OVERLAP)
    channel, pixels = tl.program_id(1), tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    values = tl.load(inputs + channel * pixel_count + pixels, pixels < pixel_count, 0.0)
    _store_channel(features, moments, channel, pixels, values, pixel_count)


@triton.jit(do_not_specialize=["width"])
def multiply_taps(
    features, weights, gamma, beta, products, width, moments, inverse_count, eps, pixel_count,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """products = weights @ relu(norm(features[:width])): all nine taps in one matrix product."""
    _wait_for_previous_kernel(OVERLAP)
    rows, pixels = tl.arange(0, PADDED_ROWS)[:, None], tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    in_batch = pixels[None, :] < pixel_count
    total = tl.zeros((PADDED_ROWS, PIXELS), tl.float32)
    for tile in range(tl.cdiv(width, CHANNELS)):
        channels = tile * CHANNELS + tl.arange(0, CHANNELS)
        in_layer = channels < width
        source = features + channels[:, None] * pixel_count + pixels[None, :]
        values = tl.load(source, in_layer[:, None] & in_batch, 0.0)
        mean, inverse_std = _load_statistics(moments, channels, inverse_count, eps)
        scale = tl.load(gamma + channels, in_layer, 0.0) * inverse_std
        shift = tl.load(beta + channels, in_layer, 0.0) - mean * scale
        activations = tl.maximum(values.to(tl.float32) * scale[:, None] + shift[:, None], 0.0)
        weight = tl.load(weights + rows * MAX_CHANNELS + channels[None, :])
        total = tl.dot(weight, activations.to(weight.dtype), total)
    target = products + rows * pixel_count + pixels[None, :]
    tl.store(target, total.to(products.dtype.element_ty), (rows < TAP_ROWS) & in_batch)


@triton.jit
def _sum_vertical_taps(top_tap, image_rows, in_batch, pixel_count, SIDE: tl.constexpr):
    above = tl.load(top_tap - SIDE, in_batch & (image_rows % SIDE > 0), 0.0)
    level = tl.load(top_tap + 3 * pixel_count, in_batch, 0.0)
    below = tl.load(top_tap + 6 * pixel_count + SIDE, in_batch & (image_rows % SIDE < SIDE - 1), 0.0)
    return above.to(tl.float32) + level.to(tl.float32) + below.to(tl.float32)


@triton.jit(do_not_specialize=["width"])
def sum_taps(
    products, features, moments, width, pixel_count,
    SIDE: tl.constexpr, PIXELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Shift and add the nine taps into the 12 feature maps from index `width`."""
    _wait_for_previous_kernel(OVERLAP)
    output = tl.program_id(1)
    image_rows, pixels = _get_pixel_tile(SIDE, PIXELS)
    first_tap, in_batch = products + 9 * output * pixel_count + pixels, pixels < pixel_count
    left = _sum_vertical_taps(first_tap, image_rows, in_batch, pixel_count, SIDE)
    centre = _sum_vertical_taps(first_tap + pixel_count, image_rows, in_batch, pixel_count, SIDE)
    right = _sum_vertical_taps(first_tap + 2 * pixel_count, image_rows, in_batch, pixel_count, SIDE)
    values = _shift_columns(left, -1, SIDE) + centre + _shift_columns(right, 1, SIDE)
    _store_channel(features, moments, width + output, pixels, values, pixel_count)


@triton.jit
def _load_normalised(features, channel, pixels, moments, inverse_count, eps, pixel_count):
    mean, inverse_std = _load_statistics(moments, channel, inverse_count, eps)
    values = tl.load(features + channel * pixel_count + pixels, pixels < pixel_count, 0.0)
    return (values.to(tl.float32) - mean) * inverse_std, inverse_std


@triton.jit
def pool(
    features, gamma, beta, pooled, moments, inverse_count, eps, pixel_count,
    SIDE: tl.constexpr, WINDOW: tl.constexpr, PIXELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The block's last normalisation, ReLU and average pooling."""
    _wait_for_previous_kernel(OVERLAP)
    AREA: tl.constexpr = WINDOW * WINDOW
    channel, pixels = tl.program_id(1), tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    normalised, _ = _load_normalised(features, channel, pixels, moments, inverse_count, eps, pixel_count)
    activations = tl.maximum(normalised * tl.load(gamma + channel) + tl.load(beta + channel), 0.0)
    windows = tl.reshape(activations, (PIXELS // (WINDOW * SIDE), WINDOW, SIDE // WINDOW, WINDOW))
    means = tl.reshape(tl.sum(tl.sum(windows, 3), 1), (PIXELS // AREA,)) / AREA
    outputs = tl.program_id(0) * (PIXELS // AREA) + tl.arange(0, PIXELS // AREA)
    target = pooled + channel * (pixel_count // AREA) + outputs
    tl.store(target, means.to(pooled.dtype.element_ty), outputs < pixel_count // AREA)


@triton.jit
def _add_norm_gradients(d_gamma, d_beta, moment_gradients, channels, gamma, gamma_part, beta_part, mask):
    """`moment_gradients` accumulates Σ γ dβ and Σ γ dγ over all norms that read a channel."""
    tl.atomic_add(d_gamma + channels, gamma_part, mask, sem="relaxed")
    tl.atomic_add(d_beta + channels, beta_part, mask, sem="relaxed")
    tl.atomic_add(moment_gradients + channels, gamma * beta_part, mask, sem="relaxed")
    tl.atomic_add(moment_gradients + MAX_CHANNELS + channels, gamma * gamma_part, mask, sem="relaxed")


@triton.jit
def backpropagate_pool(
    d_pooled, gamma, beta, d_gamma, d_beta,
    features, d_normalised, moment_gradients, moments, inverse_count, eps, pixel_count,
    SIDE: tl.constexpr, WINDOW: tl.constexpr, PIXELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Initialise `d_normalised` with the gradient of `pool`."""
    _wait_for_previous_kernel(OVERLAP)
    AREA: tl.constexpr = WINDOW * WINDOW
    channel, pixels = tl.program_id(1), tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    outputs = pixels // (WINDOW * SIDE) * (SIDE // WINDOW) + pixels % SIDE // WINDOW
    upstream = tl.load(d_pooled + channel * (pixel_count // AREA) + outputs, pixels < pixel_count, 0.0)
    normalised, _ = _load_normalised(features, channel, pixels, moments, inverse_count, eps, pixel_count)
    scale = tl.load(gamma + channel)
    gradient = tl.where(normalised * scale + tl.load(beta + channel) > 0, upstream.to(tl.float32) / AREA, 0.0)
    target = d_normalised + channel * pixel_count + pixels
    tl.store(target, (gradient * scale).to(d_normalised.dtype.element_ty), pixels < pixel_count)
    gamma_part, beta_part = tl.sum(gradient * normalised), tl.sum(gradient)
    _add_norm_gradients(d_gamma, d_beta, moment_gradients, channel, scale, gamma_part, beta_part, None)


@triton.jit
def _load_feature_gradient(
    channel, pixels, features, d_normalised, moment_gradients, moments, inverse_count, eps, pixel_count
):
    """Batch normalisation's backward pass, once for all norms that read a channel."""
    normalised, inverse_std = _load_normalised(
        features, channel, pixels, moments, inverse_count, eps, pixel_count
    )
    gradient = tl.load(d_normalised + channel * pixel_count + pixels, pixels < pixel_count, 0.0)
    mean_part = tl.load(moment_gradients + channel)
    variance_part = normalised * tl.load(moment_gradients + MAX_CHANNELS + channel)
    return inverse_std * (gradient.to(tl.float32) - (mean_part + variance_part) * inverse_count)


@triton.jit(do_not_specialize=["width"])
def shift_gradient(
    shifted, plane_stride, width,
    features, d_normalised, moment_gradients, moments, inverse_count, eps, pixel_count,
    SIDE: tl.constexpr, PIXELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Write a layer's output gradient at three column shifts, skipping a row of zeros before each image."""
    _wait_for_previous_kernel(OVERLAP)
    output = tl.program_id(1)
    image_rows, pixels = _get_pixel_tile(SIDE, PIXELS)
    gradient = _load_feature_gradient(
        width + output, pixels, features, d_normalised, moment_gradients, moments, inverse_count, eps,
        pixel_count,
    )  # fmt: skip
    target = shifted + 3 * output * plane_stride + pixels + (image_rows // SIDE + 1) * SIDE
    dtype = shifted.dtype.element_ty
    in_batch = pixels < pixel_count
    tl.store(target, _shift_columns(gradient, 1, SIDE).to(dtype), in_batch)
    tl.store(target + plane_stride, gradient.to(dtype), in_batch)
    tl.store(target + 2 * plane_stride, _shift_columns(gradient, -1, SIDE).to(dtype), in_batch)


@triton.jit(do_not_specialize=["width"])
def backpropagate_layer(
    shifted, plane_stride, width, weights, gamma, beta, d_gamma, d_beta, d_weights,
    features, d_normalised, moment_gradients, moments, inverse_count, eps, pixel_count,
    SIDE: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One layer's input, weight and norm gradients, from one read of its input."""
    _wait_for_previous_kernel(OVERLAP)
    width = width // 4 * 4  # unchanged, but the compiler can now vectorise the atomic additions
    channels, rows = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, PADDED_ROWS)
    in_layer = channels < width
    weight = tl.load(weights + rows[None, :] * MAX_CHANNELS + channels[:, None])
    mean, inverse_std = _load_statistics(moments, channels, inverse_count, eps)
    layer_gamma = tl.load(gamma + channels, in_layer, 0.0)
    scale = layer_gamma * inverse_std
    shift = tl.load(beta + channels, in_layer, 0.0) - mean * scale
    tap_offsets = (rows // 9 * 3 + rows % 3) * plane_stride + (2 - rows % 9 // 3) * SIDE
    d_weight = tl.zeros((CHANNELS, PADDED_ROWS), tl.float32)
    beta_part, product_sum = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    tile_count = tl.cdiv(pixel_count, PIXELS)
    for tile in tl.range(tl.program_id(1), tile_count, tl.num_programs(1), num_stages=STAGES):
        pixels = tile * PIXELS + tl.arange(0, PIXELS)
        in_batch = pixels[None, :] < pixel_count
        source = shifted + tap_offsets[:, None] + (pixels + pixels // (SIDE * SIDE) * SIDE)[None, :]
        upstream = tl.load(source, (rows[:, None] < TAP_ROWS) & in_batch, 0.0)
        offsets, mask = channels[:, None] * pixel_count + pixels[None, :], in_layer[:, None] & in_batch
        values = tl.load(features + offsets, mask, 0.0).to(tl.float32)
        accumulated = tl.load(d_normalised + offsets, mask, 0.0)
        preactivations = values * scale[:, None] + shift[:, None]
        gradient = tl.where(preactivations > 0, tl.dot(weight, upstream), 0.0)
        # This is the ReLU, as `gradient` is 0 there. It keeps the result in the product's register layout.
        activations = tl.where(preactivations > 0, preactivations, gradient)
        d_weight = tl.dot(activations.to(upstream.dtype), tl.trans(upstream), d_weight)
        beta_part += tl.sum(gradient, 1)
        product_sum += tl.sum(gradient * values, 1)
        total = accumulated.to(tl.float32) + gradient * layer_gamma[:, None]
        tl.store(d_normalised + offsets, total.to(accumulated.dtype), mask)
    target = d_weights + rows[None, :] * width + channels[:, None]
    tl.atomic_add(target, d_weight, in_layer[:, None] & (rows[None, :] < TAP_ROWS), sem="relaxed")
    gamma_part = (product_sum - mean * beta_part) * inverse_std
    _add_norm_gradients(
        d_gamma, d_beta, moment_gradients, channels, layer_gamma, gamma_part, beta_part, in_layer
    )


@triton.jit
def backpropagate_inputs(
    d_inputs, features, d_normalised, moment_gradients, moments, inverse_count, eps, pixel_count,
    PIXELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    _wait_for_previous_kernel(OVERLAP)
    channel, pixels = tl.program_id(1), tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    gradient = _load_feature_gradient(
        channel, pixels, features, d_normalised, moment_gradients, moments, inverse_count, eps, pixel_count
    )
    target = d_inputs + channel * pixel_count + pixels
    tl.store(target, gradient.to(d_inputs.dtype.element_ty), pixels < pixel_count)

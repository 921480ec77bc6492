"""The fixed first layer of the small convolutional network.

The first layer of a small network takes most of its arithmetic and learns little from the labels. This one is
fitted to the images alone, by k-means on whitened patches (Coates, Lee and Ng, 2011), so each image passes
through it once instead of once per epoch. Crops and flips then index its cached output.
"""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from banditlib.data.augment import Crops, to_batch

FILTER_COUNT = 48  # each also mirrored, and rectified with both signs
PATCH_SIZE = 5
CHANNELS = 64
MAP_SIZE = 12  # pooling windows of 6 pixels, 2 pixels apart, on a 32 × 32 image
GRID, STRIDE = 4, 3  # a view takes the windows that do not overlap


def make_stem_crops() -> Crops:
    """Return the 18 views of `PatchStem.compute_views`: shifts of 2 pixels in each direction, and flips."""
    pixel_indices = np.arange(2 * MAP_SIZE * MAP_SIZE).reshape(2, MAP_SIZE, MAP_SIZE)
    views = list(product(range(2), range(STRIDE), range(STRIDE)))
    return Crops(
        np.stack([pixel_indices[flip, y::STRIDE, x::STRIDE] for flip, y, x in views]), views.index((0, 1, 1))
    )


class PatchStem:
    """Convolution, threshold, pooling and a projection, fitted to uint8 images (n, 32, 32, 3)."""

    def __init__(self, images: np.ndarray) -> None:
        sample = torch.tensor(images[:: max(1, len(images) // 1000)][:1000])
        self.weight, self.bias = _fit_patch_filters(to_batch(sample))
        pooled = torch.cat(
            [self._compute_pooled_features(chunk).flatten(0, 2) for chunk in sample[::2].split(8)]
        )
        self.mean = pooled.mean(0)
        variances, eigenvectors = torch.linalg.eigh(torch.cov(pooled.T).double())
        # Libraries differ in the sign of an eigenvector.
        eigenvectors = eigenvectors * eigenvectors[:FILTER_COUNT].sum(0).sign()
        projection = (eigenvectors * (variances + 1e-6) ** -0.35)[:, -CHANNELS:].float()
        self.projection = projection / ((pooled - self.mean) @ projection).std().clamp(min=1e-3)

    def compute_views(self, images: np.ndarray) -> torch.Tensor:
        """Return each image's and its flip's feature maps, float16 (n, 2, MAP_SIZE, MAP_SIZE, CHANNELS)."""
        result = torch.empty(len(images), 2, MAP_SIZE, MAP_SIZE, CHANNELS, dtype=torch.float16)
        # Flipping an image flips its feature map, and swaps each filter with the mirrored one.
        mirrored = torch.arange(4 * FILTER_COUNT).view(2, 2, FILTER_COUNT).flip(1).flatten()
        for start in range(0, len(images), 8):  # small chunks stay in the processor's cache
            pooled = self._compute_pooled_features(torch.tensor(images[start : start + 8]))
            result[start : start + 8, 0] = (pooled - self.mean) @ self.projection
            result[start : start + 8, 1] = ((pooled - self.mean[mirrored]) @ self.projection[mirrored]).flip(
                2
            )
        return result

    def compute_centre_view(self, images: np.ndarray) -> torch.Tensor:
        """Return the centre crop for evaluation, float16 (n, GRID, GRID, CHANNELS)."""
        chunks = (torch.tensor(images[start : start + 8]) for start in range(0, len(images), 8))
        middle = slice(STRIDE // 2, None, STRIDE)
        return torch.cat(
            [
                (self._compute_pooled_features(chunk)[:, middle, middle] - self.mean) @ self.projection
                for chunk in chunks
            ]
        ).half()

    def _compute_pooled_features(self, images: torch.Tensor) -> torch.Tensor:
        responses = F.conv2d(to_batch(images), self.weight, self.bias)
        positive = F.avg_pool2d(responses.clamp(min=0.25), 2) - 0.25
        negative = -0.25 - F.avg_pool2d(responses.clamp_(max=-0.25), 2)
        return F.avg_pool2d(torch.cat([positive, negative], 1), 3, 1).relu_().sqrt_().permute(0, 2, 3, 1)


def _fit_patch_filters(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the convolution's weight and bias, with the whitening folded in."""
    patches = (
        F.unfold(torch.cat([images, images.flip(3)]), PATCH_SIZE, stride=9)
        .transpose(1, 2)
        .flatten(0, 1)
        .double()
    )
    patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))]
    mean = patches.mean(0)
    patches -= mean
    variances, eigenvectors = torch.linalg.eigh(torch.cov(patches.T))
    whitening = eigenvectors * (variances + 0.05).rsqrt() @ eigenvectors.T
    points = F.normalize(patches @ whitening)
    centroids = points[torch.arange(FILTER_COUNT) % len(points)]
    for _ in range(5):  # spherical k-means, invariant to a patch's sign
        similarity = points @ centroids.T
        nearest = similarity.abs().argmax(1)
        centroids = F.normalize(
            centroids.index_add(0, nearest, points * similarity.gather(1, nearest[:, None]))
        )
    filters = centroids @ whitening
    filters /= (patches @ filters.T).std(0)[:, None].clamp(min=1e-3)
    weight, bias = filters.view(FILTER_COUNT, 3, PATCH_SIZE, PATCH_SIZE).float(), -(filters @ mean).float()
    return torch.cat([weight, weight.flip(3)]).contiguous(memory_format=torch.channels_last), bias.repeat(2)

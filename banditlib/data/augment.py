"""Random crops and flips of a whole batch, as one gather on the data's device."""

from itertools import product

import numpy as np
import torch


def to_batch(inputs: torch.Tensor) -> torch.Tensor:
    """Convert to float32, normalise uint8 pixels, and view (n, h, w, c) as channels-last (n, c, h, w)."""
    batch = inputs.float().sub_(120).div_(64) if inputs.dtype == torch.uint8 else inputs.float()
    return batch.permute(0, 3, 1, 2) if batch.ndim == 4 else batch


class Crops:
    """A set of views. `pixel_indices[v]` are the source pixels of view v."""

    def __init__(self, pixel_indices: np.ndarray, identity_view: int) -> None:
        self.identity_view = identity_view
        self.pixel_indices = torch.from_numpy(pixel_indices)  # (view_count, height, width)

    def __len__(self) -> int:
        return len(self.pixel_indices)

    def __call__(self, inputs: torch.Tensor, indices: torch.Tensor, views: torch.Tensor) -> torch.Tensor:
        """Return view `views[k]` of example `indices[k]`. `inputs` is contiguous, with channels last."""
        self.pixel_indices = self.pixel_indices.to(inputs.device)
        pixels = inputs.view(-1, inputs.shape[-1])
        rows = self.pixel_indices[views] + (indices * (len(pixels) // len(inputs)))[:, None, None]
        return pixels.index_select(0, rows.view(-1)).view(*rows.shape, -1)


def make_crop_and_flip(image_size: int = 32, shift: int = 4) -> Crops:
    """Return shifts of up to `shift` pixels, with reflection padding, and horizontal flips."""
    padded = np.pad(np.arange(image_size * image_size).reshape(image_size, image_size), shift, mode="reflect")
    views = list(product(range(2 * shift + 1), range(2 * shift + 1), (1, -1)))
    return Crops(
        np.stack([padded[y : y + image_size, x : x + image_size][:, ::flip] for y, x, flip in views]),
        views.index((shift, shift, 1)),
    )

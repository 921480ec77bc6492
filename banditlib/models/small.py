"""Networks that train in seconds on one core."""

import torch
import torch.nn.functional as F
from torch import nn

from banditlib.models.stem import CHANNELS, GRID

HIDDEN_SIZE = 128


class MLP(nn.Sequential):
    """A multilayer perceptron with two hidden ReLU layers."""

    def __init__(self, feature_count: int, class_count: int, batch_norm: bool = False) -> None:
        super().__init__()
        for input_size in (feature_count, HIDDEN_SIZE):
            self.append(nn.Linear(input_size, HIDDEN_SIZE))
            if batch_norm:
                self.append(nn.BatchNorm1d(HIDDEN_SIZE))
            self.append(nn.ReLU(inplace=True))
        self.append(nn.Linear(HIDDEN_SIZE, class_count))


class ConvNet(nn.Sequential):
    """The trained part of the small convolutional network. It takes the output of `PatchStem`."""

    def __init__(self, class_count: int = 10, width: int = 1) -> None:
        filter_count, hidden_size = 64 * width, 256 * width
        super().__init__(
            nn.Conv2d(CHANNELS, filter_count, 2, bias=False),
            nn.BatchNorm2d(filter_count),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(filter_count * (GRID - 1) ** 2, hidden_size, bias=False),
            nn.BatchNorm1d(hidden_size),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_size, class_count),
        )

    def forward(self, feature_maps: torch.Tensor) -> torch.Tensor:
        # On so few pixels, a matrix product over the 2 × 2 patches is twice as fast as the convolution.
        conv, norm, relu, *dense_layers = self
        patches = feature_maps.permute(0, 2, 3, 1).unfold(1, 2, 1).unfold(2, 2, 1).permute(0, 1, 2, 4, 5, 3)
        kernels = conv.weight.permute(0, 2, 3, 1).flatten(1)  # type: ignore[operator]
        features = relu(norm(F.linear(patches.reshape(-1, kernels.shape[1]), kernels)[..., None, None]))
        features = features.view(len(feature_maps), -1, len(kernels)).transpose(1, 2)
        for layer in dense_layers:
            features = layer(features)
        return features

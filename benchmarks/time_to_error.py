"""The cpu profile against a five-layer network in standard PyTorch, on clean labels and one core.

python benchmarks/time_to_error.py [EPOCHS...]; the baseline trains once for each number of epochs, with
the same schedule. Times leave out decoding the files and testing, and include banditlib's fixed first layer.
"""

import sys
import time
from dataclasses import replace

import torch
import torch.nn.functional as F
from common import report
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

import banditlib as bl
from banditlib.data.cifar import load_cifar10
from banditlib.devices import autocast, has_bfloat16, limit_to_one_thread
from banditlib.experiments.profiles import get_profile
from banditlib.models.small import ConvNet
from banditlib.models.stem import PatchStem, make_stem_crops
from banditlib.recipe import DECAY_FRACTIONS
from banditlib.training import Recipe, Trainer, predict

RUN = replace(get_profile("cpu").base, recipe=Recipe(epochs=60))
(images, labels), (test_images, test_labels) = load_cifar10("train", RUN.size), load_cifar10("test")
SCALE = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.47, 0.25)])


class Augmented(torch.utils.data.Dataset):
    shift = transforms.RandomCrop(32, padding=2)
    pipeline = transforms.Compose([transforms.ToPILImage(), shift, transforms.RandomHorizontalFlip(), SCALE])

    def __len__(self):
        return len(images)

    def __getitem__(self, index):
        return self.pipeline(images[index]), labels[index]


def make_baseline_network():
    """About 280,000 parameters."""
    layers = []
    for before, after, pool in (
        (3, 32, True),
        (32, 64, True),
        (64, 64, False),
        (64, 128, True),
        (128, 128, False),
    ):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)]
        layers += [nn.MaxPool2d(2)] * pool
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def train_baseline(epochs, tuned=False):
    start = time.perf_counter()
    model = make_baseline_network().to(
        memory_format=torch.channels_last if tuned else torch.contiguous_format
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(
        optimizer, [round(fraction * epochs) for fraction in DECAY_FRACTIONS]
    )
    for _ in range(epochs):
        for batch, targets in DataLoader(Augmented(), 128, shuffle=True):
            optimizer.zero_grad()
            with autocast(torch.device("cpu"), tuned):
                loss = F.cross_entropy(model(batch), targets)
            loss.backward()
            optimizer.step()
        schedule.step()
    elapsed = time.perf_counter() - start
    return elapsed, predict(model, torch.stack([SCALE(image) for image in test_images]).permute(0, 2, 3, 1))


def train_banditlib(epochs):
    start = time.perf_counter()
    stem, model, sampler = PatchStem(images), ConvNet(), bl.UniformSampler(len(images), epochs=epochs)
    Trainer(
        model,
        stem.compute_views(images),
        labels,
        sampler,
        replace(RUN.recipe, epochs=epochs),
        make_stem_crops(),
    ).fit()
    return time.perf_counter() - start, predict(model, stem.compute_centre_view(test_images))


if __name__ == "__main__":
    precision = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"
    runs = [("banditlib", epochs, train_banditlib) for epochs in (20, RUN.recipe.epochs)]
    runs += [("baseline, float32", int(epochs), train_baseline) for epochs in sys.argv[1:] or [20]]
    runs += [(f"baseline, {precision}, channels-last", 2, lambda epochs: train_baseline(epochs, tuned=True))]
    rows = []
    with limit_to_one_thread():
        for name, epochs, function in runs:
            torch.manual_seed(0)
            elapsed, logits = function(epochs)
            error = 100 * (logits.argmax(1).numpy() != test_labels).mean()
            rows.append({"training": name, "epochs": epochs, "seconds": elapsed, "test error %": error})
    report("time_to_error", rows)

"""A small training loop as users write it."""

import io
import multiprocessing

import torch
from torch.utils.data import DataLoader, TensorDataset

import banditlib as bl

# A loader starts its workers in every epoch, and each would otherwise import torch anew.
multiprocessing.set_forkserver_preload(["banditlib.samplers"])

SAMPLERS = [
    bl.UniformSampler,
    bl.ActiveBiasSampler,
    bl.Exp3Sampler,
    bl.FPLSampler,
    bl.TrustSampler,
    bl.AgreementSampler,
]
SIZE, BATCH, CLASSES = 150, 20, 3  # eight batches, the last filled up


def make_sampler(sampler_class, **options):
    """A sampler for `make_blobs` that is active from the start."""
    eager = {
        bl.Exp3Sampler: {"pressure": 10},
        bl.FPLSampler: {"pressure": 10},
        bl.TrustSampler: {"assume_noise": True},
    }
    return sampler_class(
        **{"size": SIZE, "batch_size": BATCH, "epochs": 6} | eager.get(sampler_class, {}) | options
    )


def make_blobs():
    generator = torch.Generator().manual_seed(0)
    true_labels = torch.arange(SIZE) % CLASSES
    inputs = 3 * torch.eye(CLASSES, 6)[true_labels] + torch.randn(SIZE, 6, generator=generator)
    return TensorDataset(inputs, torch.from_numpy(bl.add_label_noise(true_labels, 0.3).labels))


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(6, CLASSES)


def train(sampler, model, epochs, workers=0, stop_after=None):
    """Returns the batches trained on."""
    loader = DataLoader(bl.Indexed(make_blobs()), batch_sampler=sampler, num_workers=workers)
    batches = []
    for _ in range(sampler.epoch, epochs):
        for indices, (inputs, labels) in loader:
            model.zero_grad()
            sampler.loss(indices, model(inputs), labels).backward()
            for parameter in model.parameters():
                parameter.data -= 0.2 * parameter.grad
            batches.append(indices.tolist())
            if len(batches) == stop_after:
                return batches
    return batches


def round_trip(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)

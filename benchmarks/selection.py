"""The cost of choosing batches: python benchmarks/selection.py [step accuracy overhead growth]"""

import sys
import time
import tracemalloc
from functools import cache
from itertools import chain, islice, repeat

import numpy as np
import torch
import torch.nn.functional as F
from common import measure_seconds, report

from banditlib.bandits import FPL, Perturbation, ReferenceFPL
from banditlib.data.augment import to_batch
from banditlib.devices import limit_to_one_thread
from banditlib.experiments.execution import SAMPLERS, load_noisy_task, train
from banditlib.experiments.job import Context
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.tasks import build_network
from banditlib.samplers.feedback import Feedback

PROFILE, BATCH = get_profile("cpu"), 128
# With these, no sampler is timed during its warm-up.
ACTIVE_OPTIONS = PROFILE.options | {"agreement": {"warmup_epochs": 3}, "trust": {"assume_noise": True}}


@cache
def get_final_weights():
    """FPL's weights at the end of a real run at 40% noise, in units of c₀."""
    bandit = train(PROFILE.run("fpl", 0.4), Context()).trainer.sampler.bandit
    return (
        bandit.weights * bandit.eta / bandit.perturbation.compute_selection_threshold(bandit.arm_count, BATCH)
    )


def make_late_bandit(cls, arms, cap):
    """A bandit with those weights' distribution, and the step size of a 200-epoch run."""
    options = PROFILE.options["fpl"]
    perturbation = Perturbation(shape=options["shape"])
    level = perturbation.compute_selection_threshold(arms, BATCH)
    eta = options["pressure"] * level / (0.02 * 200 * arms / BATCH)
    quantiles = np.random.default_rng(0).permutation(np.linspace(0, 1, arms))
    weights = np.interp(quantiles, np.linspace(0, 1, len(get_final_weights())), np.sort(get_final_weights()))
    return cls(
        arms, BATCH, eta=eta, max_resamples=cap, perturbation=perturbation, weights=weights * level / eta
    )


def measure_step():
    """One step of the reference implementation and of the fast path, against M and d."""
    rewards, rows = np.random.default_rng(0).exponential(0.02, BATCH), []
    cases = [("cap", 50_000, cap) for cap in (30, 100, 500, 1000)]
    for varied, arms, cap in [*cases, *(("arms", arms, 500) for arms in (2000, 10_000, 50_000, 200_000))]:
        for name, cls, calls in (("reference", ReferenceFPL, 1), ("fast", FPL, 1000)):
            bandit = make_late_bandit(cls, arms, cap)
            elapsed = measure_seconds(
                lambda bandit=bandit: bandit.update(bandit.draw(), rewards), calls=calls
            )
            rows.append(
                {"varied": varied, "arms": arms, "cap": cap, "implementation": name, "seconds": elapsed}
            )
        rows[-2]["speedup"], rows[-1]["speedup"] = 1.0, rows[-2]["seconds"] / elapsed
    report("fpl_step", rows)


def measure_accuracy(arms=50_000, cap=500, rounds=20_000):
    """E[min(M, σ)] of every arm, against the cut-offs of rounds of the reference implementation."""
    bandit, rng = make_late_bandit(FPL, arms, cap), np.random.default_rng(1)
    for _ in range(500):  # so that the sums have been kept up to date, not freshly made
        bandit.update(bandit.draw(), rng.exponential(0.02, BATCH))
    scores, alpha = bandit.eta * bandit.weights, bandit.perturbation.shape
    cutoffs, winners = np.empty((rounds, 2)), np.zeros((rounds, BATCH), int)
    for k in range(rounds):
        perturbed = scores + rng.exponential(size=arms) ** (-1 / alpha)
        best = np.argpartition(-perturbed, BATCH)
        winners[k], cutoffs[k] = best[:BATCH], (perturbed[best[:BATCH]].min(), perturbed[best[BATCH]])

    def compute_tail(gaps):
        return -np.expm1(-(np.maximum(gaps, 1e-30) ** -alpha))

    # The top 2,000 arms get every round; far below the cut-off, the probability is smooth in the weight.
    order = np.argsort(-scores)
    exact = np.concatenate([order[:2000], order[2000::100], order[-1:]])[::-1]
    probabilities = np.interp(
        scores, scores[exact], [compute_tail(cutoffs[:, 0] - score).mean() for score in scores[exact]]
    )
    # A winner must exceed the next score.
    gains = compute_tail(cutoffs[:, 1:] - scores[winners]) - compute_tail(cutoffs[:, :1] - scores[winners])
    probabilities += np.bincount(winners.ravel(), gains.ravel(), arms) / rounds
    expected = (1 - (1 - np.minimum(probabilities, 1)) ** cap) / probabilities
    rows = []
    for name, chosen, samples in (("all", order, 1500), ("the 400 around the cut-off", order[:400], 10_000)):
        error = 100 * (sum(bandit.resample(chosen) for _ in range(samples)) / samples / expected[chosen] - 1)
        summary = {"bias %": error.mean(), "mean error %": abs(error).mean(), "worst %": abs(error).max()}
        rows.append({"arms": name, "samples per arm": samples, **summary})
    report("fpl_accuracy", rows)


def measure_overhead(epoch_count=10, repeats=5):
    """Drawing and `sampler.loss` inside real training steps, against fixed batches and `cross_entropy`."""
    task, labels = load_noisy_task(PROFILE.run("uniform", 0.4))
    labels, size = torch.tensor(labels), len(labels)
    loops = {"baseline": None} | {
        m: cls(size, BATCH, epochs=epoch_count, **ACTIVE_OPTIONS.get(m, {})) for m, cls in SAMPLERS.items()
    }
    models = {name: build_network("convnet", 0).to(memory_format=torch.channels_last) for name in loops}
    optimizers = {
        name: torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True) for name, model in models.items()
    }

    def time_epoch(name):
        sampler, overhead_seconds, start = loops[name], 0.0, time.perf_counter()
        batches = iter(sampler or torch.randint(size, (79, BATCH)).tolist())
        for _ in range(79):
            overhead_seconds -= time.perf_counter()
            batch = next(batches)
            overhead_seconds += time.perf_counter()
            indices = torch.tensor(batch)
            logits = models[name](to_batch(task.augment(task.inputs, indices, torch.randint(18, (BATCH,)))))
            batch_labels = labels[indices]
            overhead_seconds -= time.perf_counter()
            loss = (
                sampler.loss(indices, logits, batch_labels)
                if sampler
                else F.cross_entropy(logits, batch_labels)
            )
            overhead_seconds += time.perf_counter()
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
        return overhead_seconds / 79, (time.perf_counter() - start) / 79

    timings = [{name: time_epoch(name) for name in loops} for _ in range(epoch_count)][-repeats:]
    rows = [
        {"repeat": k, "step ms": 1e3 * elapsed["baseline"][1]}
        | {f"{name} µs": 1e6 * (elapsed[name][0] - elapsed["baseline"][0]) for name in SAMPLERS}
        | {
            f"{name} %": 100 * (elapsed[name][0] - elapsed["baseline"][0]) / elapsed["baseline"][1]
            for name in SAMPLERS
        }
        for k, elapsed in enumerate(timings)
    ]
    report("overhead", rows)


def make_warm_sampler(name, size, logits, labels):
    """A sampler with three epochs of statistics, which is past its warm-up, and its bytes per example."""
    tracemalloc.start()
    sampler = SAMPLERS[name](size, BATCH, epochs=20, **ACTIVE_OPTIONS.get(name, {}))
    for shift in range(3):
        epoch_logits = np.roll(logits, shift, 1) / 4 + logits
        for start in range(0, size, len(labels)):
            indices = np.arange(start, min(start + len(labels), size))
            batch = Feedback(indices, epoch_logits[: len(indices)], labels[: len(indices)])
            sampler.statistics.record(batch, early_only=False)
        sampler.feedback_count += len(sampler) * BATCH
        sampler.end_epoch()
    next(iter(sampler))
    byte_count = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return sampler, byte_count / size


def measure_growth(sizes=(50_000, 10**7), chunk_steps=625):
    """Drawing and `sampler.update`, for one epoch of the largest size.

    The samplers take turns of `chunk_steps` steps, so that a drift in the machine's speed affects all alike.
    """
    rng, step_count = np.random.default_rng(0), max(sizes) // BATCH
    labels = rng.integers(10, size=4096)
    logits = rng.standard_normal((4096, 10), np.float32) + 3 * np.eye(10, dtype=np.float32)[labels]
    batch_logits, rows, cases = torch.tensor(logits).split(BATCH), [], []
    for name in SAMPLERS:
        make_warm_sampler(name, 2000, logits, labels)  # loads the kernels, whose memory must not count
        for size in sizes:
            sampler, byte_count = make_warm_sampler(name, size, logits, labels)
            rows.append({"sampler": name, "size": size, "µs per step": 0.0, "bytes per example": byte_count})
            cases.append((sampler, chain.from_iterable(repeat(sampler))))
    for _ in range(step_count // chunk_steps):
        for row, (sampler, batches) in zip(rows, cases, strict=True):
            start = time.perf_counter()
            for step, batch in enumerate(islice(batches, chunk_steps)):
                indices = np.array(batch)
                sampler.update(indices, batch_logits[step % len(batch_logits)], labels[indices % len(labels)])
            row["µs per step"] += 1e6 * (time.perf_counter() - start) / step_count
    report("growth", rows)


if __name__ == "__main__":
    parts = {"step": measure_step, "accuracy": measure_accuracy}
    parts |= {"overhead": measure_overhead, "growth": measure_growth}
    with limit_to_one_thread():
        for name in sys.argv[1:] or parts:
            parts[name]()

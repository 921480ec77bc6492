import copy
import random
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import BATCH, CLASSES, SAMPLERS, SIZE, make_blobs, make_model, make_sampler, round_trip, train
from torch.utils.data import DataLoader, Subset

import banditlib as bl
from banditlib.samplers.bandit import BanditSampler

every_sampler = pytest.mark.parametrize("sampler_class", SAMPLERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def give_feedback(sampler, indices, logits=None):
    logits = torch.randn(len(indices), CLASSES) if logits is None else logits
    return sampler.update(indices, logits, torch.as_tensor(indices) % CLASSES)


@every_sampler
def test_training_with_workers_and_past_the_planned_end(sampler_class):
    sampler = make_sampler(sampler_class, epochs=2)
    batches = train(sampler, make_model(), epochs=5, workers=2)
    assert len(sampler) == 8 and len(batches) == 40 and {len(batch) for batch in batches} == {BATCH}
    assert np.array_equal(sampler.draws, np.bincount(np.ravel(batches), minlength=SIZE))
    assert sampler.weights.shape == (SIZE,) and np.isfinite(sampler.weights).all()


def test_uniform_covers_every_example_in_each_epoch_even_after_a_peek():
    sampler = make_sampler(bl.UniformSampler)
    next(iter(DataLoader(bl.Indexed(make_blobs()), batch_sampler=sampler, num_workers=2)))
    batches = train(sampler, make_model(), epochs=2)
    assert set(np.ravel(batches[:8])) == set(np.ravel(batches[8:])) == set(range(SIZE))
    assert batches[:8] != batches[8:] and sampler.epoch == 2


@every_sampler
def test_an_epoch_after_a_truncated_one_is_full(sampler_class):
    sampler = make_sampler(sampler_class)
    train(sampler, make_model(), epochs=1, stop_after=3)
    assert len(list(sampler)) == 8


@every_sampler
@pytest.mark.parametrize(("stop", "workers", "delay"), [(27, 0, 0), (24, 0, 0), (27, 2, 0), (30, 1, 4)])
def test_two_resumes_equal_the_uninterrupted_run(sampler_class, stop, workers, delay):
    whole, whole_model = make_sampler(sampler_class, delay=delay), make_model()
    expected = train(whole, whole_model, 5, workers)
    sampler, model, batches = make_sampler(sampler_class, delay=delay), make_model(), []
    for steps in (stop, 2, None):
        batches += train(sampler, model, 5, workers, steps)
        state, sampler = round_trip(sampler.state_dict()), make_sampler(sampler_class, seed=7, delay=delay)
        sampler.load_state_dict(state)
        sampler.load_state_dict(round_trip(sampler.state_dict()))
    assert batches == expected
    assert torch.equal(model.weight, whole_model.weight) and sampler.suspects().equals(whole.suspects())


def test_a_peek_after_loading_loses_no_batch():
    expected, sampler, model = (
        train(make_sampler(bl.FPLSampler), make_model(), 2),
        make_sampler(bl.FPLSampler),
        make_model(),
    )
    batches = train(sampler, model, 2, stop_after=3)
    sampler.load_state_dict(sampler.state_dict())
    next(iter(sampler))
    assert batches + train(sampler, model, 2) == expected


@pytest.mark.parametrize("state_format", [1, 2])
@pytest.mark.parametrize("sampler_class", SAMPLERS[:5])
def test_states_of_earlier_releases_load_and_continue(sampler_class, state_format):
    path = Path(__file__).with_name("fixtures") / f"samplers-format-{state_format}.pt"
    saved = torch.load(path)[sampler_class.__name__]
    former_defaults = {"shape": 0.45, "cap": 100} if sampler_class is bl.FPLSampler else {}
    if state_format == 1:
        former_defaults |= {"eta": 30 * 0.15**3 * 7.5 ** (1 / 0.45) / (0.02 * 48)} if former_defaults else {}
        sampler = sampler_class(SIZE, BATCH, epochs=6, **former_defaults)
    else:
        sampler = make_sampler(sampler_class, **former_defaults)
    sampler.load_state_dict(saved["state"])
    sampler.load_state_dict(round_trip(sampler.state_dict()))
    stored = saved["state"]["state"]
    assert sampler.draws.tolist() == stored["evidence"]["draws"].tolist()
    assert len(set(np.argsort(-sampler.compute_log_odds())[:30]) & set(saved["ranking"][:45])) >= 25
    assert list(copy.deepcopy(sampler)) == saved["rest_of_pass"]
    if isinstance(sampler, BanditSampler):
        assert sampler.throttle == 1 and sampler.weights.tolist() == stored["bandit"]["weights"].tolist()
    if sampler_class is bl.TrustSampler and state_format == 2:
        assert sampler.strength == 1 and sampler.weights[saved["ranking"][:20]].max() < 0.7
    assert train(sampler, make_model(), 8)


@pytest.mark.parametrize("change", [{"epochs": 40}, {"shape": 0.45}, {"perturbation": "gumbel"}])
def test_fpl_resumed_with_other_settings_draws_as_a_new_sampler_does(change):
    options = {"epochs": 10, "pressure": 10}
    saved = bl.FPLSampler(1000, 50, **options)
    if "epochs" not in change:
        options = {"epochs": 10, "eta": saved.bandit.eta}
    resumed, expected = (bl.FPLSampler(1000, 50, **options | change) for _ in range(2))
    for sampler in (saved, expected):
        sampler.bandit.update_weights(np.arange(100), np.full(100, 3 / saved.bandit.eta))
    resumed.load_state_dict(saved.state_dict())

    def summarise(sampler):
        arms, importance = np.concatenate([sampler.bandit.draw() for _ in range(400)], axis=1)
        return np.mean(arms < 100), importance.mean()

    assert summarise(resumed) == pytest.approx(summarise(expected), rel=0.07)


@pytest.mark.parametrize("sampler_class", SAMPLERS[2:])
def test_a_delay_makes_runs_independent_of_the_workers(sampler_class):
    runs = [train(make_sampler(sampler_class, delay=4), make_model(), 4, workers) for workers in (0, 2)]
    assert runs[0] == runs[1]


def test_late_feedback_uses_the_importance_of_its_draw():
    sampler = make_sampler(
        bl.Exp3Sampler, pressure=None, eta=0.01, warmup=0, reward=lambda indices, *_: torch.ones(len(indices))
    )
    batches = iter(sampler)
    early = next(batches)
    at_draw = sampler.queue.pending[0].draw.importance
    for _ in range(6):
        give_feedback(sampler, next(batches))
    before = sampler.weights
    give_feedback(sampler, early)
    assert (sampler.weights - before)[early] == pytest.approx(0.01 * at_draw)


@every_sampler
def test_batches_may_be_split_joined_and_reordered(sampler_class):
    whole, pieces = make_sampler(sampler_class), make_sampler(sampler_class)
    logits = torch.randn(8, SIZE, CLASSES)
    for epoch in range(4):
        batches = list(whole)
        assert batches == list(pieces)
        for batch in batches:
            give_feedback(whole, batch, logits[epoch, batch])
        for part in (batches[0][:7], batches[0][:6:-1], batches[1] + batches[2], *batches[3:]):
            give_feedback(pieces, part, logits[epoch, part])
        assert np.array_equal(pieces.draws, whole.draws) and not pieces.queue.pending
        pieces.load_state_dict(whole.state_dict())


@every_sampler
def test_a_mixed_batch_mixes_the_losses_and_updates_the_dominant_examples(sampler_class):
    sampler, reference, model = make_sampler(sampler_class), make_sampler(sampler_class), make_model()
    train(sampler, model, 5)
    reference.load_state_dict(sampler.state_dict())
    indices, partners = next(iter(sampler)), torch.arange(BATCH).roll(1)
    inputs, labels = make_blobs()[indices]
    mix = 0.3 * torch.eye(BATCH) + 0.7 * torch.eye(BATCH)[partners]
    logits = model(mix @ inputs)
    losses = sampler.loss(indices, logits, labels, reduction="none", mix=mix)
    weights, targets = reference.update(next(iter(reference)), logits[partners.argsort()], labels)
    own = weights * F.cross_entropy(logits, targets, reduction="none")
    partner = weights[partners] * F.cross_entropy(logits, targets[partners], reduction="none")
    torch.testing.assert_close(losses, 0.3 * own + 0.7 * partner)
    assert np.array_equal(sampler.statistics.mean_rewards, reference.statistics.mean_rewards)


def test_an_example_that_dominates_no_input_is_not_updated():
    sampler, mix = bl.UniformSampler(3, epochs=1), [[1, 0, 0], [0.6, 0.4, 0], [0, 0.2, 0.8]]
    sampler.update(indices := next(iter(sampler)), torch.randn(3, CLASSES), [0, 1, 2], mix=mix)
    assert sampler.statistics.observation_counts[indices].tolist() == [1, 0, 1] and sampler.draws.all()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("size", "option", "message"),
    [(100, "batch_sampler", "100 examples, but the data set has 150"), (SIZE, "sampler", "batch_sampler=")],
)
def test_a_misconfigured_loader_raises_with_the_cause(size, option, message, workers):
    with pytest.raises(bl.InputError, match=message):
        sampler = make_sampler(bl.TrustSampler, size=size)
        next(iter(DataLoader(bl.Indexed(make_blobs()), num_workers=workers, **{option: sampler})))


def test_a_data_set_may_take_whole_batches():
    sampler = make_sampler(bl.TrustSampler)
    for indices, (inputs, labels) in DataLoader(bl.Indexed(make_blobs()), sampler=sampler, batch_size=None):
        sampler.loss(indices, make_model()(inputs), labels)
    assert sampler.draws.all()


def test_pressure_gives_the_step_size():
    paper = dict(steps=78_200, typical_reward=0.02)
    assert bl.FPLSampler(50_000, pressure=0.0025, shape=0.45, beta=20, **paper).bandit.eta == pytest.approx(
        18, rel=0.05
    )
    assert bl.Exp3Sampler(50_000, pressure=470, **paper).bandit.eta == pytest.approx(0.3, rel=0.01)
    assert bl.FPLSampler(50_000, **paper).bandit.max_resamples == 500


def test_the_torch_core_trains_too():
    assert len(train(make_sampler(bl.FPLSampler, core="torch"), make_model(), 2)) == 16


OPTIONS = [{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1}, {"ignore_index": 1}]
OPTIONS += [{"weight": torch.tensor([1.0, 2, 5]), "label_smoothing": 0.2, "ignore_index": 0}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("form", ["labels", "weights", "probabilities"])
def test_loss_takes_the_options_of_cross_entropy(options, form):
    class Plain(bl.UniformSampler):
        def advice(self, indices, labels):
            hot = (labels[:, None] == np.arange(CLASSES)).astype(np.float32)
            ones = None if form == "labels" else np.ones(len(labels), np.float32)
            return ones, hot if form == "probabilities" else labels

    sampler, logits, labels = make_sampler(Plain), torch.randn(BATCH, CLASSES), torch.arange(BATCH) % CLASSES
    loss = sampler.loss(next(iter(sampler)), logits, labels, **options)
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels, **options))


@every_sampler
def test_update_returns_what_loss_uses(sampler_class):
    sampler, reference, model = make_sampler(sampler_class), make_sampler(sampler_class), make_model()
    train(sampler, model, 5)
    reference.load_state_dict(sampler.state_dict())
    indices = next(iter(sampler))
    inputs, labels = make_blobs()[indices]
    weights, targets = reference.update(next(iter(reference)), model(inputs), labels)
    own = (weights * F.cross_entropy(model(inputs), targets, reduction="none")).mean()
    torch.testing.assert_close(sampler.loss(indices, model(inputs), labels), own)


@every_sampler
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_logits_may_have_other_precisions(sampler_class, dtype):
    sampler, model = make_sampler(sampler_class), make_model()
    train(sampler, model, 4)
    indices = next(iter(sampler))
    inputs, labels = make_blobs()[indices]
    loss = sampler.loss(indices, (1000 * model(inputs)).to(dtype), labels)
    loss.backward()
    assert loss.isfinite() and np.isfinite(sampler.weights).all()


@every_sampler
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_logits_are_skipped_with_a_warning(sampler_class, bad):
    sampler = make_sampler(sampler_class)
    train(sampler, make_model(), 4)
    weights, scores = sampler.weights, sampler.suspects()["score"]
    with pytest.warns(UserWarning, match="NaN or infinite"):
        for indices in sampler:
            logits = torch.zeros(BATCH, CLASSES).index_fill(1, torch.tensor(1), bad)
            loss = sampler.loss(indices, logits, make_blobs()[indices][1])
            assert not loss.isfinite(), "a loss scaler must detect the overflow"
    assert np.array_equal(sampler.weights, weights) and sampler.suspects()["score"].equals(scores)


GOOD = {"logits": torch.zeros(BATCH, CLASSES), "labels": torch.zeros(BATCH, dtype=torch.long)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(BATCH)}, r"shape \[batch, classes\]"),
        ({"logits": torch.zeros(BATCH, 7, CLASSES)}, "per-token"),
        ({"logits": torch.zeros(BATCH, 5)}, "earlier batches had 3"),
        ({"logits": {"logits": 0}}, "float tensor"),
        ({"labels": torch.full((BATCH, CLASSES), 1 / 3)}, "mixup"),
        ({"labels": torch.zeros(BATCH, CLASSES, dtype=torch.long)}, "multi-label"),
        ({"labels": torch.full((BATCH,), 3)}, "label 3, but 3 logits allow 0 to 2"),
        ({"labels": torch.full((BATCH,), -1)}, "label -1"),
        ({"indices": torch.arange(BATCH).half()}, "float casts"),
        ({"indices": torch.arange(BATCH) + SIZE}, "0 to 149"),
        ({"indices": torch.zeros(BATCH, dtype=torch.long)}, "no batch that awaits feedback"),
        ({"mix": 0.3}, r"mix must have shape \[20, 20\]"),
        ({"mix": torch.ones(BATCH, BATCH)}, "sum to 1"),
        ({"indices": torch.arange(BATCH)[None], "logits": torch.zeros(1, BATCH, 3)}, "batch_sampler="),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_invalid_feedback_raises_and_changes_no_state(change, message):
    sampler = make_sampler(bl.FPLSampler)
    train(sampler, make_model(), 1)
    good, draws = GOOD | {"indices": next(iter(sampler))}, sampler.draws
    with pytest.raises(bl.InputError, match=message):
        sampler.loss(**good | change)
    assert np.array_equal(sampler.draws, draws)
    sampler.loss(**good)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bl.FPLSampler(10), "epochs= or steps="),
        (lambda: bl.FPLSampler(make_blobs(), epochs=1), "number of examples"),
        (lambda: bl.FPLSampler(10, 0, epochs=1), "batch_size"),
        (lambda: bl.FPLSampler(10, epochs=1, pressure=np.nan), "pressure"),
        (lambda: bl.FPLSampler(10, epochs=1, perturbation="normal"), "frechet"),
        (lambda: bl.TrustSampler(10, epochs=1).suspects(), "before training"),
        (lambda: bl.TrustSampler(10, epochs=1).confirm([10]), "0 to 9"),
        (
            lambda: make_sampler(bl.FPLSampler).load_state_dict(make_sampler(bl.Exp3Sampler).state_dict()),
            "belongs to Exp3",
        ),
        (
            lambda: (s := make_sampler(bl.FPLSampler)).load_state_dict(s.state_dict() | {"format": 9}),
            "upgrade",
        ),
        (
            lambda: give_feedback(s := make_sampler(bl.ActiveBiasSampler, reward="margin"), next(iter(s))),
            "from 0 to",
        ),
        (
            lambda: give_feedback(
                s := make_sampler(bl.FPLSampler, reward=lambda i, *_: i / 0), next(iter(s))
            ),
            "reward must",
        ),
        (lambda: bl.FPLSampler(10, epochs=1, reward="accuracy"), "variance, agreement"),
        (lambda: bl.FPLSampler(10, epochs=1, pressure=1, eta=1), "not both"),
        (lambda: bl.Exp3Sampler(10, epochs=1, variant="p"), "variant"),
    ],
)
def test_invalid_arguments_raise_with_the_cause(build, message):
    with pytest.raises(bl.InputError, match=message):
        build()


def test_an_epoch_without_feedback_warns():
    sampler = make_sampler(bl.TrustSampler)
    with warnings.catch_warnings(action="error"):
        list(sampler)
    with pytest.warns(UserWarning, match="sampler.loss"):
        list(sampler)


@every_sampler
def test_global_generators_are_unchanged(sampler_class):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, sampler = states(), make_sampler(sampler_class)
    for _ in range(4):
        for indices in sampler:
            give_feedback(sampler, indices, torch.ones(BATCH, CLASSES))
    assert states() == before


@every_sampler
def test_at_most_150_bytes_an_example_at_1000_classes(sampler_class):
    size, logits = 200_000, torch.randn(4096, 1000)
    train(make_sampler(sampler_class), make_model(), 3)  # loads the kernels
    tracemalloc.start()
    sampler = sampler_class(size, 4096, epochs=3)
    for _, indices in zip(range(2), sampler, strict=False):
        sampler.update(indices, logits, torch.tensor(indices) % 1000)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held <= 150 * size


@every_sampler
@pytest.mark.filterwarnings("ignore:the labels cannot be judged")
@pytest.mark.parametrize(("size", "batch"), [(1, 1), (9, 1), (5, 64)])
def test_tiny_sets_and_batches(sampler_class, size, batch):
    sampler = sampler_class(size, batch, epochs=5)
    for _ in range(5):
        for indices in sampler:
            assert give_feedback(sampler, indices).targets.sum().item() == pytest.approx(len(indices))
    assert len(sampler.suspects()) == size


def test_indexed_keeps_batched_fetching_collators_and_subsets():
    class Batched(list):
        def __getitems__(self, indices):
            return [{"value": 10 * self[index]} for index in indices]

    assert bl.Indexed(Batched([1, 2]), key="index").__getitems__([1]) == [{"value": 20, "index": 1}]
    loader = DataLoader(bl.Indexed(Subset(["a", "b", "c"], [2, 0])), batch_size=2, collate_fn=dict)
    assert list(loader) == [{0: "c", 1: "a"}]
    with pytest.raises(bl.InputError, match="dictionary"):
        bl.Indexed([1], key="index")[0]

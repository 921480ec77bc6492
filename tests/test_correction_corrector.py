"""The public interface of `LabelCorrector`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.preprocessing import scale

from banditlib.correction import STRATEGIES, LabelCorrector
from banditlib.data import libsvm
from banditlib.data.noise import add_label_noise
from banditlib.data.sources import find_data
from banditlib.errors import InputError

CLASS_NAMES = np.array(["cat", "dog", "émeu"])


def make_dataset(class_count=3, n=150):
    """Return features, labels with 25% pair noise, and true labels."""
    rng = np.random.default_rng(0)
    true_labels = np.arange(n) % class_count
    features = 3 * np.eye(3)[true_labels] + rng.normal(size=(n, 3))
    return (
        features,
        CLASS_NAMES[np.where(rng.random(n) < 0.25, (true_labels + 1) % class_count, true_labels)],
        CLASS_NAMES[true_labels],
    )


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("method", STRATEGIES)
def test_every_index_is_queried_once_and_the_result_is_the_clean_model(method, class_count):
    features, labels, true_labels = make_dataset(class_count)
    corrector = LabelCorrector(features, labels, method, burn_in=10, regularization=1)
    all_indices = []
    while len(indices := corrector.ask(7)):
        all_indices += indices.tolist()
        corrector.tell(indices[1:], true_labels[indices[1:]])
    assert sorted(all_indices) == list(range(150))
    assert corrector.pending.tolist() == sorted(all_indices[::7])
    corrector.tell(corrector.pending, true_labels[corrector.pending])
    assert corrector.labels.tolist() == true_labels.tolist()
    clean = LabelCorrector(features, true_labels, "passive", regularization=1)
    np.testing.assert_allclose(corrector.predict_proba(features), clean.predict_proba(features), atol=3e-3)
    assert np.mean(corrector.predict(features) == true_labels) > 0.9


def test_querying_all_examples_terminates_when_most_scores_are_zero():
    features, labels, true_labels = make_dataset(2, 3000)
    corrector = LabelCorrector(features, np.where(true_labels == "cat", labels, true_labels), "wurl", kappa=1)
    indices = corrector.ask(100)
    corrector.tell(indices, true_labels[indices])
    assert sorted([*indices, *corrector.ask(10**6)]) == list(range(3000))


def test_delayed_revised_and_missing_answers_equal_immediate_ones():
    features, labels, true_labels = make_dataset()
    immediate, delayed = LabelCorrector(features, labels, "ml"), LabelCorrector(features, labels, "ml")
    indices = immediate.ask(60)
    immediate.tell(indices, true_labels[indices])
    first, second = delayed.ask(30), delayed.ask(30)
    delayed.tell(second, ["dog"] * 30)
    delayed.tell(first[:4], [None, np.nan, "", pd.NA])
    assert delayed.pending.tolist() == sorted(first)
    for index in indices[::-1]:
        delayed.tell(index, true_labels[index])
    np.testing.assert_allclose(delayed.noise_rates, immediate.noise_rates)
    assert delayed.ask(10).tolist() == immediate.ask(10).tolist()


def test_ml_noise_rates_ignore_unsolicited_answers():
    features, labels, true_labels = make_dataset()
    corrector = LabelCorrector(features, labels, "ml", burn_in=5)
    mislabeled = np.flatnonzero(labels != true_labels)
    corrector.tell(mislabeled, true_labels[mislabeled])
    np.testing.assert_array_equal(corrector.noise_rates, np.eye(3))
    assert not set(mislabeled) & set(corrector.ask(150))


@pytest.mark.parametrize("convert_matrix", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("method", STRATEGIES)
def test_restored_corrector_equals_an_uninterrupted_one(method, convert_matrix, tmp_path):
    features, labels, true_labels = make_dataset(2 if convert_matrix is np.asarray else 3)
    features = convert_matrix(features)
    uninterrupted, resumed = (LabelCorrector(features, labels, method, 4, burn_in=10) for _ in range(2))
    for _ in range(6):
        indices = uninterrupted.ask(6)
        assert resumed.ask(6).tolist() == indices.tolist()
        for corrector in uninterrupted, resumed:
            corrector.tell(indices[:4], true_labels[indices[:4]])
        resumed.save(tmp_path / "state")
        resumed = LabelCorrector.load(tmp_path / "state", features)
    assert resumed.pending.tolist() == uninterrupted.pending.tolist()
    np.testing.assert_allclose(
        resumed.predict_proba(features), uninterrupted.predict_proba(features), atol=1e-9
    )


def test_load_rejects_missing_mismatched_newer_and_corrupt_files(tmp_path):
    features, labels, _ = make_dataset()
    path = tmp_path / "state.npz"
    with pytest.raises(InputError, match="cannot read"):
        LabelCorrector.load(path, features)
    LabelCorrector(features, labels).save(path)
    with pytest.raises(InputError, match="another order"):
        LabelCorrector.load(path, features[::-1])
    saved_bytes = path.read_bytes()
    np.savez(path, header=json.dumps({"format": 3}))
    with pytest.raises(InputError, match="format 3"):
        LabelCorrector.load(path, features)
    for content in saved_bytes[:500], b"", b"text":
        path.write_bytes(content)
        with pytest.raises(InputError, match="corrupt"):
            LabelCorrector.load(path, features)


def test_dataframe_with_constant_column_and_absent_class_equals_lists():
    features, labels, true_labels = make_dataset()
    frame = pd.DataFrame(features, index=range(500, 650)).assign(constant=0.1)
    binary_labels = pd.Series(np.where(labels == "émeu", "cat", labels), frame.index, dtype="category")
    corrector = LabelCorrector(frame, binary_labels, classes=CLASS_NAMES, regularization=1)
    corrector.tell(range(150), pd.Series(true_labels))
    expected = LabelCorrector(features.tolist(), true_labels.tolist(), regularization=1).predict(features)
    assert corrector.predict(frame.assign(constant=7)).tolist() == expected.tolist()


def test_columns_are_matched_by_name_before_and_after_loading(tmp_path):
    features, labels, _ = make_dataset()
    frame = pd.DataFrame(features, columns=["a", "b", 3])
    corrector, shuffled = LabelCorrector(frame, labels), frame[[3, "a", "b"]].assign(name="text")
    corrector.save(tmp_path / "state")
    expected = corrector.predict_proba(features)
    for instance in corrector, *(LabelCorrector.load(tmp_path / "state", x) for x in (features, shuffled)):
        np.testing.assert_allclose(instance.predict_proba(shuffled), expected)
        for ambiguous in frame.rename(columns={"b": "c"}), frame[["b", "a", "b", 3]]:
            with pytest.raises(InputError, match="exactly one column 'b'"):
                instance.predict(ambiguous)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_sparse_state_loads_and_resumes(version):
    """Never regenerate these files: add one for each new format."""
    features = sparse.csr_array([[k % 3 * 4 + k % 5, k % 2] for k in range(40)])
    path = Path(__file__).with_name("fixtures") / f"corrector-sparse-format-{version}.npz"
    corrector = LabelCorrector.load(path, features)
    assert corrector.pending.tolist() == [0, 21, 39]
    assert corrector.noise_rates.diagonal() == pytest.approx([1.0, 0.7184, 0.9121], abs=1e-3)
    assert corrector.predict_proba(features[:1])[0] == pytest.approx([0.8629, 0.137, 0.0001], abs=1e-3)
    corrector.tell(range(40), np.arange(40) % 3)
    assert np.mean(corrector.predict(features) == np.arange(40) % 3) > 0.8


def test_save_writes_the_array_names_of_format_2(tmp_path):
    LabelCorrector(*make_dataset()[:2]).save(tmp_path / "state.npz")
    fixture = Path(__file__).with_name("fixtures") / "corrector-sparse-format-2.npz"
    with np.load(tmp_path / "state.npz") as actual, np.load(fixture) as expected:
        assert set(actual) == set(expected)


def make_imbalanced_dataset(return_X_y):
    rng = np.random.default_rng(0)
    true_labels = (rng.random(6000) < 0.15).astype(int)
    return rng.normal(size=(6000, 10)) + 0.7 * true_labels[:, None], true_labels


@pytest.mark.parametrize(
    ("load", "noise"), [(make_imbalanced_dataset, 0.15), (load_breast_cancer, 0.2), (load_digits, 0.2)]
)
def test_correct_answers_do_not_increase_the_default_test_error(load, noise):
    features, true_labels = load(return_X_y=True)
    rare_class_index, error_increases = np.bincount(true_labels).argmin(), []
    for seed in range(8):
        train, test = np.array_split(np.random.default_rng(seed).permutation(len(true_labels)), 2)
        labels = add_label_noise(true_labels[train], noise, seed=seed + 10).labels
        corrector, errors = LabelCorrector(features[train], labels, seed=seed), []
        for k in 0, 10, 15, 25, 25, 25:
            indices = corrector.ask(k)
            corrector.tell(indices, true_labels[train][indices])
            is_error = corrector.predict(features[test]) != true_labels[test]
            errors.append([is_error.mean(), is_error[true_labels[test] == rare_class_index].mean()])
        error_increases.append(np.max(errors, axis=0) - errors[0])
    assert (np.max(error_increases, axis=0) < [0.015, 0.1]).all()


def test_joint_noise_rates_use_unsolicited_answers():
    _, labels, true_labels = make_dataset(n=600)
    corrector = LabelCorrector(np.ones((600, 1)), labels)  # the features are uninformative
    corrector.tell(range(600), true_labels)
    np.testing.assert_allclose(
        corrector.noise_rates, pd.crosstab(true_labels, labels, normalize="index"), atol=0.03
    )


def test_cross_validated_regularization_prevents_overfitting():
    features, labels, true_labels = make_dataset(n=1200)
    features = np.hstack([features, np.random.default_rng(1).normal(size=(1200, 100))])
    tuned, weak = (
        np.mean(
            LabelCorrector(features[:300], labels[:300], regularization=value).predict(features)
            != true_labels
        )
        for value in (None, 1)
    )
    assert tuned < weak - 0.03


@pytest.mark.parametrize("method", STRATEGIES)
@pytest.mark.parametrize("features", [np.ones((4, 2)), sparse.csr_array((4, 2)), 1e9 * np.eye(4)])
def test_probabilities_are_finite_on_degenerate_features(features, method):
    corrector = LabelCorrector(features, [0, 0, 0, 1], method, burn_in=0)
    for label in 1, 0, 1, 1:
        corrector.tell(corrector.ask(), label)
        assert np.isfinite(corrector.predict_proba(features)).all()


@pytest.mark.parametrize("values", [[-1, 1], [False, True], [0.0, 2.0]])
def test_predictions_have_the_dtype_and_values_of_the_labels(values):
    features, _, true_labels = make_dataset(2)
    labels = np.array(values)[(true_labels == "dog") * 1]
    predicted = LabelCorrector(features, labels).predict(features)
    assert predicted.dtype == labels.dtype and np.mean(predicted == labels) > 0.9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features": np.zeros(150)}, "shape"),
        ({"features": np.full((150, 2), np.nan)}, "NaN"),
        ({"features": [["a"]] * 150}, "must be numbers"),
        ({"labels": ["cat"] * 150}, "two classes"),
        ({"labels": [0, 1]}, "features has 150 rows, but labels has 2"),
        ({"labels": [0, 1, None] * 50}, r"labels\[2\] is missing"),
        ({"labels": [0, 1, "1"] * 50}, "all strings or all numbers"),
        ({"labels": np.arange(150)}, "not ids or measurements"),
        ({"labels": np.eye(150)}, "one value for each example"),
        ({"classes": ["cat", "dog"]}, "'émeu' is not one of the classes"),
        ({"method": "best"}, "method must be one of"),
        ({"seed": -1}, "seed"),
        ({"regularization": 0}, "regularization"),
        ({"kappa": 2}, "kappa"),
        ({"burn_in": 0.5}, "burn_in"),
    ],
)
def test_invalid_constructor_arguments_raise(overrides, message):
    features, labels, _ = make_dataset()
    with pytest.raises(InputError, match=message):
        LabelCorrector(**{"features": features, "labels": labels} | overrides)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.tell([0, 1], ["dog", "Dog"]), "'Dog' is not one of the classes"),
        (lambda c: c.tell([0, 150], ["dog", "dog"]), "0 to 149"),
        (lambda c: c.tell([0, -1], ["dog", "dog"]), "0 to 149"),
        (lambda c: c.tell([True, False], ["dog", "dog"]), "must be integers"),
        (lambda c: c.tell([0, 0], ["dog", "cat"]), "two different values for index 0"),
        (lambda c: c.tell([0, 1], ["dog"]), "indices has 2 values, but true_labels has 1"),
        (lambda c: c.ask(-1), "k must be"),
        (lambda c: c.predict(np.zeros((1, 5))), "must have 3 columns, got 5"),
    ],
)
def test_invalid_call_raises_and_leaves_state_unchanged(call, message):
    features, labels, _ = make_dataset()
    corrector = LabelCorrector(features, labels)
    with pytest.raises(InputError, match=message):
        call(corrector)
    assert corrector.labels.tolist() == labels.tolist()
    assert len(corrector.checked) == len(corrector.pending) == 0


def test_corrector_imports_neither_torch_nor_matplotlib():
    code = (
        "import sys, banditlib; banditlib.LabelCorrector; print({'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_corrector_converges_to_logistic_regression_on_clean_imbalanced_labels():
    """Before any answer, model misspecification is attributed to noise, which inflates minority recall."""
    if not find_data("libsvm/ijcnn1*"):
        pytest.skip("needs BANDITLIB_DATA")
    features, labels = libsvm.load("ijcnn1")
    training, test = np.split(np.random.default_rng(0).permutation(len(labels))[:12_000], [2000])
    features = scale(features.toarray())
    corrector = LabelCorrector(features[training], labels[training])
    for _ in range(10):
        corrector.tell(indices := corrector.ask(50), labels[training][indices])
    reference = LogisticRegression().fit(features[training], labels[training])
    actual, expected = (recall_score(labels[test], m.predict(features[test])) for m in (corrector, reference))
    assert actual == pytest.approx(expected, abs=0.03) and np.diag(corrector.noise_rates).min() > 0.97

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import banditlib as bl
from banditlib.audit import neighbors
from banditlib.audit.scoring import CrossValidation, ScoringOptions

NEAREST_NEIGHBORS = KNeighborsClassifier(5)  # the model that copies mislead most


def make_blobs(row_count, width=10, scale=1.5):
    """Features in three classes, labels with 10% flips, and the mask of flips."""
    rng, true_labels = np.random.default_rng(0), np.arange(row_count) % 3
    noisy = bl.add_label_noise(true_labels, 0.1, seed=0)
    features = scale * rng.normal(size=(3, width))[true_labels] + rng.normal(size=(row_count, width))
    return features, noisy.labels, noisy.mask


def draw_repeats(row_count):
    rng = np.random.default_rng(1)
    return rng.permutation(np.repeat(np.arange(row_count), rng.integers(2, 11, row_count)))


def get_flags(table):
    return table.sort_values("position")["flagged"].to_numpy()


def find_groups(frame):
    return CrossValidation(
        bl.load_dataset(frame), ScoringOptions(encoder="none" if "text" in frame else None), None
    ).groups


@pytest.mark.parametrize(
    ("width", "scale", "jitter"), [(10, 1.5, 0), (10, 1.5, 0.05), (200, 0.4, 0), (200, 0.4, 0.3)]
)
def test_copies_do_not_hide_errors(width, scale, jitter):
    (features, labels, is_error), rows = make_blobs(200, width, scale), draw_repeats(200)
    copies = features[rows] + jitter * np.random.default_rng(2).normal(size=(len(rows), width))
    expected = f1_score(is_error[rows], get_flags(bl.find_suspects(features, labels))[rows])
    assert f1_score(is_error[rows], get_flags(bl.find_suspects(copies, labels[rows]))) > expected - 0.05 > 0.7


def test_edited_texts_do_not_hide_errors_from_a_pipeline():
    rng, rows, (_, labels, is_error) = np.random.default_rng(0), draw_repeats(120), make_blobs(120)
    words = ["".join(rng.choice(list("abcdefghijklmnop"), 6)) for _ in range(120 * 5)]
    topics = ["red green blue pink", "cat dog eel fox", "oak ash elm fir"]
    texts = [f"{topics[row % 3]} {' '.join(words[row::120])} {rng.integers(100)}" for row in rows]
    table = bl.find_suspects(texts, labels[rows], model=make_pipeline(CountVectorizer(), NEAREST_NEIGHBORS))
    assert f1_score(is_error[rows], get_flags(table)) > 0.9


@pytest.mark.parametrize("source", ["id column", "named column", "array"])
def test_rows_of_one_patient_share_a_fold(source):
    (features, labels, is_error), rows = make_blobs(150, width=30), np.repeat(np.arange(150), 8)
    visits = pd.DataFrame(features[rows] + 0.7 * np.random.default_rng(2).normal(size=(1200, 30)))
    frame, groups = {
        "id column": (visits.assign(patient_id=rows), None),
        "named column": (visits.assign(patient=rows), "patient"),
        "array": (visits, rows),
    }[source]
    table = bl.find_suspects(frame, labels[rows], groups=groups, model=NEAREST_NEIGHBORS)
    assert f1_score(is_error[rows], get_flags(table)) > 0.8


def test_missing_ids_and_ids_of_whole_classes_form_no_groups():
    features, labels, _ = make_blobs(300)
    patients = [None] * 200 + [f"p{row // 2}" for row in range(100)]
    groups = find_groups(pd.DataFrame(features).assign(label=labels, patient_id=patients, category_id=labels))
    assert np.bincount(groups.fold_groups).max() < 10
    assert np.array_equal(groups.fold_groups[200::2], groups.fold_groups[201::2])
    assert "'category_id' repeats, but its groups are too large" in groups.notes[-1]


def test_equal_rows_of_a_coarse_table_are_not_copies():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.choice(list("SML"), 600), "shop": rng.choice(list("wxyz"), 600)})
    groups = find_groups(frame.assign(label=rng.integers(2, size=600)))
    assert len(set(groups.fold_groups)) == len(set(groups.conflict_sets)) == 600


def test_near_copies_are_found_beside_a_column_that_is_mostly_zero():
    (features, labels, _), rng = make_blobs(300, width=5), np.random.default_rng(3)
    values = np.tile(np.column_stack([features, 1000 * (rng.random((300, 3)) < 0.03)]), (2, 1))
    values += 0.02 * values.std(axis=0) * rng.normal(size=values.shape)
    groups = find_groups(pd.DataFrame(values).assign(label=np.tile(labels, 2)))
    assert np.mean(groups.copy_sets[:300] == groups.copy_sets[300:]) > 0.8


def test_a_small_tight_class_is_not_a_set_of_copies():
    rng, labels = np.random.default_rng(0), np.arange(300) % 30
    frame = pd.DataFrame(20 * rng.normal(size=(30, 10))[labels] + rng.normal(size=(300, 10)))
    assert np.bincount(find_groups(frame.assign(label=labels)).fold_groups).max() <= 3


def test_a_text_is_a_copy_even_if_its_other_columns_differ():
    rng = np.random.default_rng(0)
    texts = [" ".join("".join(rng.choice(list("abcdefgh"), 5)) for _ in range(6)) for _ in range(100)]
    groups = find_groups(
        pd.DataFrame({"text": texts * 2, "age": rng.normal(size=200), "label": [0, 1] * 100})
    )
    assert (
        np.array_equal(groups.fold_groups[:100], groups.fold_groups[100:])
        and len(set(groups.copy_sets)) > 100
    )


def test_conflicting_duplicates_are_listed_until_they_are_resolved():
    features, labels, _ = make_blobs(60)
    frame = pd.DataFrame(features).assign(label=labels).iloc[[*range(60), 5, 6, 7]].reset_index(drop=True)
    frame["label"] = [*labels, (labels[5] + 1) % 3, labels[6], None]
    assert bl.find_suspects(frame, "label", model=NEAREST_NEIGHBORS).attrs["conflicts"] == [[5, 60]]
    audit = bl.Audit(frame)
    assert [rows.tolist() for rows in audit.run().conflicts] == [[5, 60]]
    audit.answer({60: labels[5]})
    assert audit.run().conflicts == []


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("ward", "no column 'ward'"),
        ([1, 2], "2 values"),
        ([1] * 30, "one group"),
        ("label", "is the label column"),
    ],
)
def test_invalid_groups_are_rejected_before_anything_is_written(groups, message, tmp_path):
    features, labels, _ = make_blobs(30)
    with pytest.raises(bl.InputError, match=message):
        bl.Audit(pd.DataFrame(features).assign(label=labels), tmp_path / "out", groups=groups)
    assert not (tmp_path / "out").exists()


def test_the_approximate_search_finds_near_copies(monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_EXACT_ROWS", 100)
    rng = np.random.default_rng(0)
    points = np.tile(rng.normal(size=(1500, 20)), (2, 1)) + 0.05 * rng.normal(size=(3000, 20))
    distances, indices = neighbors.find_neighbors(points.astype(np.float32), 5, seed=0)
    assert np.mean(indices[:, 0] == (np.arange(3000) + 1500) % 3000) > 0.98
    assert (np.diff(distances) >= 0).all() and (np.diff(np.sort(indices)) > 0).all()

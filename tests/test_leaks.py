import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import banditlib as bl
from banditlib.audit.scoring import ScoredDataset, ScoringOptions

ROW_COUNT = 300
TRUE_LABELS = np.arange(ROW_COUNT) % 3
LABELS = np.where(np.arange(ROW_COUNT) % 10 == 0, (TRUE_LABELS + 1) % 3, TRUE_LABELS)
NAMES = np.array(list("abc"), object)


def make_frame(distance=4, **columns):
    points = distance * np.eye(3)[TRUE_LABELS] + np.random.default_rng(0).normal(0, 0.7, (ROW_COUNT, 3))
    return pd.DataFrame(points).add_prefix("x").assign(label=LABELS, **columns)


def score_frame(frame, **options):
    return ScoredDataset(bl.load_dataset(frame), ScoringOptions(model=LogisticRegression(), **options))


def make_leaks():
    rng = np.random.default_rng(1)
    dissenters = rng.integers(0, 6, ROW_COUNT)
    votes = np.array([np.where(dissenters == voter, (LABELS + 1) % 3, LABELS) for voter in range(3)])
    days = np.argsort(np.argsort(LABELS, kind="stable")) // 7
    return {
        "copy": {"leak": NAMES[LABELS]},
        "finer code": {"leak": LABELS * 2 + rng.integers(2, size=ROW_COUNT)},
        "score": {"leak": LABELS + rng.random(ROW_COUNT)},
        "corrected copy": {"leak": np.r_[TRUE_LABELS[0], LABELS[1:]]},
        "copy with blanks": {"leak": np.where(rng.random(ROW_COUNT) < 0.4, None, NAMES[LABELS])},
        "filled for one class": {"leak": np.where(LABELS == 1, rng.random(ROW_COUNT), np.nan)},
        "date": {"leak": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")},
        "one-hot": {f"is_{name}": (label == LABELS) * 1 for label, name in enumerate(NAMES)},
        "annotators": {f"annotator{voter}": NAMES[votes[voter]] for voter in range(3)},
        "vote counts": {f"votes_{name}": (votes == label).sum(axis=0) for label, name in enumerate(NAMES)},
    }


@pytest.mark.parametrize("kind", make_leaks())
def test_a_leaking_column_is_excluded_and_named(kind):
    columns = make_leaks()[kind]
    scored = score_frame(make_frame(**columns))
    assert scored.excluded_columns == list(columns) and all(
        repr(name) in scored.notes[-1] for name in columns
    )
    assert np.array_equal(scored.scores.flagged, score_frame(make_frame()).scores.flagged)
    assert scored.scores.flagged[LABELS != TRUE_LABELS].mean() > 0.7


def test_the_built_in_models_warn_of_a_leak_and_keep_retains_it():
    frame = make_frame(leak=NAMES[LABELS])
    with pytest.warns(UserWarning, match="'leak'.*keep="):
        assert bl.find_suspects(frame, "label")["flagged"].sum() > 22
    scored = score_frame(frame, keep="leak")
    assert scored.excluded_columns == [] and scored.scores.flagged.sum() < 10
    with pytest.raises(bl.InputError, match="no column 'lake'"):
        bl.Audit(frame, keep=["lake"])


def test_a_column_that_follows_the_true_class_is_used():
    labels = np.where(np.arange(ROW_COUNT) % 75 == 0, (TRUE_LABELS + 1) % 3, TRUE_LABELS)
    scored = score_frame(make_frame(distance=2, kind=NAMES[TRUE_LABELS]).assign(label=labels))
    assert scored.excluded_columns == [] and "'kind'" in scored.notes[-1]


@pytest.mark.parametrize("correlation", [0, 0.4, 0.8])
def test_a_score_that_determines_pass_or_fail_is_used(correlation):
    hours, luck = np.random.default_rng(0).normal(size=(2, 600))
    score = (60 + 15 * (correlation * hours + (1 - correlation**2) ** 0.5 * luck)).round()
    scored = score_frame(pd.DataFrame({"hours": hours, "score": score, "label": score >= 55}))
    assert scored.excluded_columns == [] and scored.scores.can_judge


def test_measurements_that_separate_clean_classes_are_used():
    assert score_frame(load_iris(as_frame=True).frame).excluded_columns == []
    for distance in (3, 6):
        weak = TRUE_LABELS + np.random.default_rng(1).normal(0, 0.5, ROW_COUNT)
        assert score_frame(make_frame(distance, weak=weak).assign(label=TRUE_LABELS)).excluded_columns == []


def test_copies_of_rows_do_not_make_every_column_a_leak():
    scored = score_frame(make_frame().iloc[np.repeat(np.arange(ROW_COUNT), 20)])
    assert scored.excluded_columns == [] and not any("determine" in note for note in scored.notes)


@pytest.mark.parametrize("columns", [["label", "leak"], ["label", "leak", "x0"]])
def test_labels_cannot_be_judged_if_only_a_leak_predicts_them(columns):
    findings = bl.Audit(make_frame(distance=0, leak=NAMES[LABELS])[columns]).run()
    assert findings.excluded_columns == ["leak"] and not findings.can_judge

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import banditlib as bl
from banditlib.audit import models
from banditlib.audit.features import Features
from banditlib.audit.findings import Findings
from banditlib.audit.loading import from_memory
from banditlib.audit.spot_checks import SpotChecks

CLASSES = np.array(["<script>alert(1)</script>", "=1+1", "plain"])
ERROR_ROWS = set(range(0, 150, 10))


def make_clusters(row_count=150):
    """Three separate clusters. Every tenth label is wrong."""
    true_labels = np.arange(row_count) % 3
    labels = np.where(np.arange(row_count) % 10 == 0, (true_labels + 1) % 3, true_labels)
    points = (4 * np.eye(3)[true_labels] + np.random.default_rng(0).normal(0, 0.5, (row_count, 3))).round(3)
    return pd.DataFrame(points, columns=["x", "<i>y", "@z"]).assign(label=CLASSES[labels])


def make_two_classes(row_count, fraction, distance, width=10):
    rng = np.random.default_rng(0)
    true_labels = (rng.random(row_count) < fraction).astype(int)
    return rng.normal(size=(row_count, width)) + (
        true_labels[:, None] - 0.5
    ) * distance / width**0.5, true_labels


def get_flagged(table):
    return set(table["example"][table["flagged"]])


def test_obvious_errors_in_a_minority_rank_first():
    features, labels = make_two_classes(1500, 0.13, 2.0)
    rows = np.argsort(features.sum(axis=1))[:50:10]
    labels[rows] = 1
    table = bl.find_suspects(features, labels)
    assert set(rows) <= set(table["example"][:10]) & get_flagged(table)


@pytest.mark.parametrize("kind", ["weak minority", "ordinal grades", "200 classes"])
def test_clean_overlapping_classes_get_few_flags_and_no_claim(kind):
    features, labels = make_two_classes(600 if kind == "200 classes" else 1000, 0.1, 0.75)
    if kind == "ordinal grades":
        labels = pd.qcut(features[:, 0] + 0.4 * np.random.default_rng(1).normal(size=1000), 5, labels=False)
    elif kind == "200 classes":
        labels = np.arange(600) % 200
        features += np.random.default_rng(1).normal(size=(200, 10))[labels]
    findings = bl.Audit(pd.DataFrame(features).assign(label=labels)).run()
    assert np.all(np.bincount(labels, findings.flagged) <= np.ceil(np.bincount(labels) / 4))
    assert findings.flagged.mean() < 0.04
    assert np.isnan(findings.noise_rate) and "unknown" in findings.summary and findings.advice == ""
    assert not any(claim in findings.summary.lower() for claim in ("at least", "wrong", "%"))


def test_assume_noise_flags_more_and_gives_a_rate():
    features, true_labels = make_two_classes(600, 0.5, 2.5)
    noisy = bl.add_label_noise(true_labels, 0.2, seed=1)
    frame = pd.DataFrame(features).assign(label=noisy.labels)
    default, assumed = (bl.Audit(frame, assume_noise=value).run() for value in (None, True))
    assert assumed.flagged.sum() > default.flagged.sum() and np.isnan(default.noise_rate)
    assert assumed.noise_rate == pytest.approx(0.2, abs=0.07) and "Assuming" in assumed.summary


def test_heavy_noise_in_an_embedding_is_flagged_without_a_cap():
    rng, true_labels = np.random.default_rng(0), np.arange(1000) % 10
    noisy = bl.add_label_noise(true_labels, 0.4, seed=1)
    vectors = 0.4 * rng.normal(size=(10, 128))[true_labels] + rng.normal(size=(1000, 128))
    table = bl.find_suspects(vectors, noisy.labels).sort_values("position")
    assert f1_score(noisy.mask, table["flagged"]) > 0.9 and np.isnan(table.attrs["noise_rate"])


def test_a_wide_embedding_is_reduced_and_still_predicts():
    features, true_labels = make_two_classes(120, 0.5, 25, width=3000)
    audit = bl.Audit(from_memory(features[:100]).with_labels(true_labels[:100]))
    assert audit.run().vectors.shape[1] <= 384
    assert audit.predict(features[100:]).tolist() == true_labels[100:].tolist()


def test_labels_that_cannot_be_judged_are_still_ranked():
    rng = np.random.default_rng(0)
    is_error = rng.random(600) < 0.1
    with pytest.warns(UserWarning, match="cannot be judged"):
        table = bl.find_suspects(rng.normal(size=(600, 5)), is_error ^ (rng.random(600) < 0.01))
    assert not table["flagged"].any()
    assert average_precision_score(is_error, table.sort_values("position")["score"]) > 0.8


def test_errors_in_many_small_classes_are_found():
    rng = np.random.default_rng(0)
    true_labels = np.arange(500) % 50
    noisy = bl.add_label_noise(true_labels, 0.2, seed=1)
    features = 1.5 * rng.normal(size=(50, 20))[true_labels] + rng.normal(size=(500, 20))
    assert len(get_flagged(bl.find_suspects(features, noisy.labels)) ^ set(np.flatnonzero(noisy.mask))) < 35


@pytest.mark.parametrize("width", [10, 200])
def test_without_signal_nothing_is_claimed(width, tmp_path):
    features, labels = make_two_classes(400, 0.2, 0, width)
    audit = bl.Audit(pd.DataFrame(features).assign(label=labels), tmp_path)
    findings = audit.run()
    assert not findings.can_judge and not findings.flagged.any() and np.isnan(findings.noise_rate)
    assert "no better than chance" in findings.summary and "%" not in findings.summary
    assert "cannot be judged" in (tmp_path / "report.html").read_text("utf-8")
    asked = audit.ask(110)
    audit.answer({i: labels[i] for i in asked})
    findings = audit.run()
    assert 0 < findings.noise_rate <= findings.noise_interval[1] < 0.12 and not findings.flagged.any()


def test_embeddings_and_columns_combine():
    rng = np.random.default_rng(0)
    true_labels = np.arange(600) % 4
    noisy = bl.add_label_noise(true_labels, 0.15, seed=1)
    vectors = rng.normal(0, 0.4, (2, 256))[true_labels // 2] + rng.normal(size=(600, 256))
    frame = pd.DataFrame({"vector": list(vectors), "size": true_labels % 2 + rng.normal(0, 0.15, 600)})
    assert len(get_flagged(bl.find_suspects(frame, noisy.labels)) ^ set(np.flatnonzero(noisy.mask))) < 10


def test_large_tables_get_their_own_models(monkeypatch):
    monkeypatch.setattr(models, "MAX_SMALL_ROWS", 1000)
    findings = bl.Audit(make_clusters(3000)).run()
    assert "network" in findings.method and np.mean(findings.flagged != (np.arange(3000) % 10 == 0)) < 0.005


def test_find_suspects_keeps_the_users_names():
    frame = make_clusters().set_axis([f"n{i}" for i in range(150)])
    table = bl.find_suspects(frame, "label")
    assert list(table) == ["example", "label", "suggested", "score", "flagged", "position"]
    assert get_flagged(table) == {f"n{i}" for i in ERROR_ROWS} and table["score"].is_monotonic_decreasing
    assert all(row.suggested == CLASSES[int(row.example[1:]) % 3] for row in table.itertuples())


def test_find_suspects_takes_any_model_or_its_probabilities():
    frame = make_clusters()
    points, labels = frame.iloc[:, :3].to_numpy(), pd.factorize(frame["label"], sort=True)[0]
    words = [f"a {('cat', 'dog', 'eel')[i % 3]} number{i}" for i in range(150)]
    probabilities = LogisticRegression().fit(points, labels).predict_proba(points)
    for features, options in [
        (points, {"model": LinearSVC()}),
        (sparse.csr_matrix(points), {}),
        (frame.iloc[:, :3].assign(colour=list("rg") * 75), {"model": LogisticRegression()}),
        (words, {"model": make_pipeline(CountVectorizer(), MultinomialNB())}),
        (
            frame.iloc[:, :3].to_dict("records"),
            {"model": make_pipeline(DictVectorizer(sparse=False), LinearSVC())},
        ),
        (None, {"probabilities": probabilities}),
        (None, {"probabilities": pd.DataFrame(probabilities[:, ::-1], columns=[2, 1, 0])}),
        (None, {"probabilities": pd.DataFrame(probabilities[:, ::-1], columns=["2", "1", "0"])}),
        (None, {"probabilities": np.pad(probabilities, [(0, 0), (0, 1)])}),
    ]:
        assert len(get_flagged(bl.find_suspects(features, labels, **options)) ^ ERROR_ROWS) <= 2


def test_probability_columns_are_matched_by_name():
    codes, columns = np.resize([0, 0, 0, 1, 2], 100), ["Negative", "Positive", "Neutral"]
    probabilities = pd.DataFrame(0.05 + 0.85 * np.eye(3)[codes], columns=columns)
    table = bl.find_suspects(None, np.char.lower(columns)[codes], probabilities=probabilities)
    assert not table["flagged"].any() and table["suggested"].equals(table["label"])
    with pytest.raises(bl.InputError, match="do not name the classes"):
        bl.find_suspects(None, np.array(list("abc"))[codes], probabilities=probabilities)


def test_class_weight_refers_to_the_users_labels():
    features, labels = make_two_classes(300, 0.5, 1)
    table = bl.find_suspects(features, labels + 1, model=LogisticRegression(class_weight={1: 20}))
    assert np.mean(table["suggested"] == 1) > 0.8


def test_cleaned_and_predict_keep_the_index_and_the_dtypes():
    frame = make_clusters().assign(label=np.arange(150, dtype=np.int16) % 3, count=np.arange(150) % 7)
    frame.index = pd.Index(np.arange(150) + 1000, name="sample")
    audit, expected = bl.Audit(frame), frame.copy()
    audit.answer({1004: 2})
    expected.loc[1004, "label"] = 2
    pd.testing.assert_frame_equal(audit.cleaned(), expected)
    predicted = audit.predict(frame.drop(columns="label")[:3])
    assert predicted.dtype == np.int16 and predicted.tolist() == [0, 1, 2]


def test_positions_and_index_labels_cannot_be_confused():
    frame = make_clusters(30).set_axis(np.arange(30)[::-1])
    audit = bl.Audit(frame)
    with pytest.raises(bl.InputError, match=r'by="position".*by="index"'):
        audit.answer({3: "plain"})
    with pytest.raises(bl.InputError, match="key 30 of answers is not a position from 0 to 29"):
        audit.answer({3: "plain", 30: "plain"})
    audit.answer({3: "plain"}, by="position")
    audit.answer({5: "plain"}, by="index")
    assert set(audit.review.get_checked()) == {3, 24}
    with pytest.raises(bl.InputError, match="key 40 of answers is not in the index"):
        audit.answer({40: "plain"}, by="index")
    nested = bl.Audit(frame.set_axis(pd.MultiIndex.from_product([range(15), ["a", "b"]])))
    nested.answer({(3, "b"): "plain"})
    nested.answer({3: "plain"})
    assert set(nested.review.get_checked()) == {3, 7}
    named = bl.Audit(frame.set_axis(["same", "same", *(f"n{row}" for row in range(2, 30))]))
    named.answer({"n7": "plain"})
    named.answer({8: "plain"})
    assert set(named.review.get_checked()) == {7, 8}
    with pytest.raises(bl.InputError, match="repeated labels"):
        named.answer({"same": "plain"})


@pytest.mark.parametrize(("classes", "blank"), [([False, True], None), ([3, 7], np.nan), (["a", "b"], "")])
def test_find_suspects_keeps_the_kind_of_labels_and_takes_blanks_for_none(classes, blank):
    features, true_labels = make_two_classes(100, 0.5, 12)
    probabilities = LogisticRegression().fit(features, true_labels).predict_proba(features)
    labels = [blank, classes[1 - true_labels[1]], *(classes[k] for k in true_labels[2:])]
    table = bl.find_suspects(None, labels, probabilities=probabilities)
    assert table["example"][0] == 1 and str(table["suggested"][0]) == str(classes[true_labels[1]])
    assert table["example"][table["label"].isna()].tolist() == [0]


def test_an_audit_takes_the_values_of_the_frame_that_it_was_given():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(150) % 7, "D")
    frame = make_clusters().assign(day=days, label=[np.nan, *(np.arange(1, 150) % 3)])  # a gap makes floats
    audit = bl.Audit(frame)
    audit.answer({0: frame["label"][3]})
    assert audit.run().labels[0] == 0
    assert audit.predict(frame[1:2].assign(day=pd.NaT)) == audit.predict(frame[1:2]) == [1.0]
    for new, message in (frame[:0], "no examples"), (frame.assign(day="1/2/2024"), "'day'"):
        with pytest.raises(bl.InputError, match=message):
            audit.predict(new)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (list("ab") * 5, {}, "need one label each"),
        (["a"] * 20, {}, "at least two classes"),
        ("kind", {}, "no column 'kind'"),
        (list("ab") * 10, {"model": "forest"}, "scikit-learn classifier"),
        (list("ab") * 10, {"model": LinearSVC}, "scikit-learn classifier"),
        ([0, 1] * 10, {"model": LinearRegression()}, "scikit-learn classifier"),
        (list("ab") * 10, {"probabilities": np.ones((20, 2))}, "a sum of 1"),
        (list("ab") * 10, {"probabilities": np.ones((20, 4)) / 4}, "4 columns"),
        (list("ab") * 10, {"assume_noise": "yes"}, "assume_noise must be"),
        (list("ab") * 10, {"probabilities": np.ones((20, 2)) / 2, "groups": range(20)}, "do not apply"),
        (list("ab") * 10, {"encoder": "some/name"}, "no images or texts"),
    ],
)
def test_find_suspects_names_bad_input(labels, options, message):
    with pytest.raises(bl.InputError, match=message):
        bl.find_suspects(np.arange(40.0).reshape(20, 2) ** 0.5, labels, **options)


def test_an_audit_in_memory_cleans_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_clusters().assign(colour=list("rg") * 75)
    frame.loc[7, ["label", "x"]] = None
    audit = bl.Audit(frame)
    assert audit.run().suggested[7] == 1 and np.isnan(audit.findings.score[7])
    audit.answer({10: CLASSES[1], 7: CLASSES[1], 20: None})
    assert 20 not in audit.ask(100) and audit.findings.errors_found == 1
    cleaned = audit.cleaned()
    assert np.flatnonzero(cleaned["label"].astype(object) != frame["label"]).tolist() == [7, 10]
    dropped = set(frame.index) - set(audit.cleaned(drop_flagged=True).index)
    assert len(dropped) > 10 and dropped <= ERROR_ROWS - {10}
    new = frame.drop(columns="label").iloc[:3, ::-1].assign(colour="blue")
    assert audit.predict(new).tolist() == CLASSES.tolist() and audit.predict(new[:1]) == CLASSES[0]
    with pytest.raises(bl.InputError, match="lack the columns 'x'"):
        audit.predict(new.drop(columns="x"))
    with pytest.raises(bl.InputError, match="not one of the classes"):
        audit.answer({0: "plian"})
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def boundary_errors():
    """An audit of labels whose errors lie near the class boundary, and the true labels."""
    features, true_labels = make_two_classes(2000, 0.5, 3.0, width=4)
    near = np.exp(-((features.sum(axis=1) / 3) ** 2))
    labels = true_labels ^ (
        np.random.default_rng(1).random(2000) < 0.02 + near * np.where(true_labels, 0.6, 0.1)
    )
    audit = bl.Audit(pd.DataFrame(features).assign(label=labels))
    audit.run()
    return audit, true_labels


def answer_rows(audit, true_labels, choose, seed=0):
    scored = audit._scored
    spot_checks = SpotChecks(scored.predictions, scored.scores.log_odds, audit.answers.fingerprints, seed)
    rows = choose(Findings(scored, spot_checks, {}, []))
    findings = Findings(scored, spot_checks, {i: true_labels[i] for i in rows.tolist()}, [])
    return findings, findings.labels != true_labels


def test_answers_improve_the_unchecked_scores_and_give_a_rate(boundary_errors):
    audit, true_labels = boundary_errors
    before, (findings, is_error) = (
        audit.findings,
        answer_rows(audit, true_labels, lambda findings: findings.ask(200)),
    )
    is_unchecked = ~findings.checked
    assert findings.noise_rate == pytest.approx(is_error.mean(), abs=0.04)
    assert np.mean((findings.score - is_error)[is_unchecked] ** 2) < 0.9 * np.mean(
        (before.score - is_error)[is_unchecked] ** 2
    )
    assert findings.expected_errors() == pytest.approx(is_error[findings.ask(100)].sum(), abs=15)
    assert f"corrected: {findings.errors_found}." in findings.advice and "95%" in findings.summary
    spot_checks = before.spot_check[before.ask(200)]
    assert 0.3 < spot_checks.mean() < 0.5 and np.all(before.chance[before.ask(200)][spot_checks] > 0)


def test_the_interval_covers_the_true_rate(boundary_errors):
    trials = [answer_rows(*boundary_errors, lambda findings: findings.ask(200), seed) for seed in range(40)]
    bounds = np.array([(*findings.noise_interval, is_error.mean()) for findings, is_error in trials])
    assert np.mean((bounds[:, 0] <= bounds[:, 2]) & (bounds[:, 2] <= bounds[:, 1])) >= 0.9
    assert np.mean(bounds[:, 1] - bounds[:, 0]) < 0.13


def test_the_interval_is_valid_for_selectively_answered_questions(boundary_errors):
    audit, true_labels = boundary_errors
    mistakes = audit.data.labels != true_labels
    for choose in (
        lambda findings: findings.ranking[:200],
        lambda findings: findings.ask(600)[mistakes[findings.ask(600)]],
    ):
        findings, is_error = answer_rows(audit, true_labels, choose)
        assert findings.noise_interval[0] <= is_error.mean() <= findings.noise_interval[1]


@pytest.mark.parametrize("width", [10, 200])
def test_one_mistaken_answer_changes_few_flags(width):
    features, true_labels = make_two_classes(1000, 0.5, 4, width)
    audit = bl.Audit(from_memory(features).with_labels(bl.add_label_noise(true_labels, 0.05, seed=1).labels))
    rows = audit.ask(6)
    expected = answer_rows(audit, true_labels, lambda findings: rows)[0].flagged
    for row in rows:
        answers = true_labels ^ (np.arange(1000) == row)
        flagged = answer_rows(audit, answers, lambda findings: rows)[0].flagged
        assert np.sum(flagged != expected) <= 0.3 * expected.sum()


def test_the_rate_is_zero_when_every_label_is_checked():
    audit = bl.Audit(make_clusters())
    assert audit.run().headline == "15 of 150 labels are flagged for review."
    audit.answer({i: CLASSES[i % 3] for i in audit.ask(1000)})
    assert audit.run().noise_interval == (0, 0) and len(audit.ask(5)) == audit.findings.noise_rate == 0


def test_spot_checks_still_count_when_the_input_is_sorted(tmp_path):
    frame = make_clusters(900)
    audit = bl.Audit(frame, tmp_path)
    audit.answer({i: CLASSES[i % 3] for i in audit.ask(120)})
    assert bl.Audit(frame.sort_values("x"), tmp_path).run().noise_interval[1] < 0.2


def test_new_examples_are_read_as_the_known_ones_even_if_rare_or_durations():
    rare = np.arange(1500) % 2 == 1
    shops = np.where(rare, np.arange(1500) // 4 + 1000, np.arange(1500) // 2 % 50).astype(str)
    waits = pd.to_timedelta(np.random.default_rng(0).random(1500), "h")
    frame = pd.DataFrame({"shop": np.char.add("s", shops), "wait": waits, "label": np.arange(1500) % 3})
    features = Features(data := bl.load_dataset(frame), None, progress=False)
    known = features.transform(data).table
    again = features.transform(from_memory(frame[-9:].drop(columns="label"), like=data)).table
    assert data.numbers == ["wait"] and known[-1, -1] == 1 and again == pytest.approx(known[-9:])


def test_find_suspects_names_examples_of_unequal_shape():
    with pytest.raises(bl.InputError, match="differ in shape"):
        bl.find_suspects([[1, 2], [3]] * 20, [0, 1] * 20)

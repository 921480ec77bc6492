import csv
import errno
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from reviewing import (
    CLASSES,
    FakeFindings,
    Project,
    enter_answers,
    make_ids,
    make_table,
    read_rows,
    write_rows,
)

import banditlib as bl
from banditlib.audit.loading import from_memory
from banditlib.audit.review import Review
from banditlib.audit.spreadsheet import format_csv, unescape_cell

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.run_audit()
    return project


def test_entered_answers_are_used_and_survive_later_runs(project):
    before = project.path.read_bytes()
    enter_answers(project.suspects, {1: "'=1+1", 2: " PLAIN", 3: "Keep", 4: "skip"}, delimiter=";")
    for _ in range(2):
        assert project.get_answers(project.suspects) == {1: "=1+1", 2: "plain", 3: CLASSES[0]}
        rows = {int(row["row"]) - 2: row for row in read_rows(project.suspects)}
        assert not any(row["answer"] for row in rows.values())
        assert (rows[2]["so far"], rows[4]["so far"]) == ("You answered 'plain'.", "You skipped it.")
    assert read_rows(project.out / "corrected_labels.csv")[1]["checked"] == "True"
    assert project.path.read_bytes() == before


def test_an_answer_typed_over_the_earlier_one_counts(project):
    project.open_review().answers.record({1: 0})
    project.run_audit()
    enter_answers(project.suspects, {1: "plain"}, column="so far")
    assert project.get_answers() == {1: "plain"}


def test_a_stale_copy_or_an_open_spreadsheet_reverts_nothing(project):
    enter_answers(project.suspects, {1: "plain"})
    shutil.copy(project.suspects, project.copy)
    project.run_audit().answers.record({1: 0}, "panel")
    assert project.get_answers(project.copy) == project.get_answers(project.copy) == {1: CLASSES[0]}
    enter_answers(project.copy, {2: "=1+1"}, target=project.suspects)
    assert project.get_answers() == {1: CLASSES[0], 2: "=1+1"}


def test_a_later_answer_replaces_a_spreadsheets_answer_only_if_that_was_read(project):
    review = project.open_review()
    enter_answers(project.suspects, {2: "plain"}, target=project.copy)
    enter_answers(project.suspects, {1: "plain"})
    review.answers.record({1: 0, 2: 0})
    state = project.open_review(project.copy).answers.get_state()
    assert (state.answers, list(state.conflicts)) == ({1: 0}, [2])


def test_answers_in_an_unknown_order_are_asked_again(project):
    project.open_review().answers.record({7: 0}, "panel")
    enter_answers(project.suspects, {7: "plain"})  # typed before the click, or after?
    assert project.get_answers() == {}
    assert "uncertain, not applied: 1" in project.open_review().notes[-1]
    first = read_rows(project.suspects)[0]
    assert first["row"] == "9" and "and 'plain', in an order that is unknown" in first["so far"]
    enter_answers(project.suspects, {7: "plain"})
    assert project.get_answers() == {7: "plain"}


def test_an_answer_that_is_typed_again_in_an_old_copy_is_not_ignored(project):
    shutil.copy(project.suspects, project.copy)
    enter_answers(project.suspects, {1: "plain"})
    project.run_audit(project.copy).answers.record({1: 0}, "panel")
    assert project.get_answers(project.copy) == {1: CLASSES[0]}
    enter_answers(project.copy, {1: "plain"})
    assert list(project.open_review(project.copy).answers.get_state().conflicts) == [1]


def test_answers_typed_during_the_search_are_kept(project):
    review = project.open_review()
    findings = FakeFindings(review)
    enter_answers(project.suspects, {1: "plain"})
    review.write(findings)
    assert project.get_answers() == {1: "plain"}


def test_an_answer_that_is_deleted_from_the_spreadsheet_is_retracted(project):
    project.open_review().answers.record({1: 0})
    project.run_audit()
    enter_answers(project.suspects, {1: "plain", 2: "=1+1"})
    project.open_review().answers.record({5: 0}, "panel")
    enter_answers(project.suspects, {1: "", 2: ""})
    assert project.get_answers() == {1: CLASSES[0], 5: CLASSES[0]}


def test_an_empty_old_copy_that_is_saved_over_the_spreadsheet_retracts_nothing(project):
    shutil.copy(project.suspects, project.copy)
    enter_answers(project.suspects, {1: "plain"})
    project.run_audit()
    shutil.copy(project.copy, project.suspects)
    assert project.get_answers() == {1: "plain"}


def test_answers_in_a_workbook_are_read_and_edited_labels_are_reported(project):
    spreadsheet = pd.read_csv(project.suspects, dtype={"answer": object})
    spreadsheet.loc[1, "answer"], spreadsheet.loc[3, "label"] = "plain", "plain"
    spreadsheet.to_excel(project.out / "suspects.xlsx", index=False)
    enter_answers(project.suspects, {4: "plain"}, column="label")
    assert project.get_answers() == {1: "plain"}
    assert (
        "suspects.xlsx: 1. Only the column 'answer' is read. Not applied: the edits of 'label' in rows '5'"
        in project.open_review().notes[-1]
    )
    report = (project.out / "report.html").read_text("utf-8")
    assert "suspects.csv: 0. Only the column" in report and "earlier/suspects-" in report


def test_single_answers_read_each_line_of_the_log_once(project, monkeypatch):
    answers, lines, parse = project.open_review().answers, [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: lines.append(line) or parse(line))
    for index in range(30):
        answers.record({index: 0})
    assert len(answers.current()[0]) == 30 and len(lines) == len(set(lines)) == 60


ID_COLUMNS = {
    "real": lambda frame: frame,
    "none": lambda frame: frame.drop(columns="id"),
    "running": lambda frame: frame.assign(id=range(1, len(frame) + 1)),
    "prefixed": lambda frame: frame.assign(id=[f"T-{k:03}" for k in range(len(frame))]),
}
EDITS = {
    "columns reordered": lambda frame: frame.iloc[:, ::-1],
    "column added": lambda frame: frame.assign(more=np.arange(len(frame)) / 7),
    "index saved": lambda frame: frame.reset_index(drop=True).reset_index(),
    "rows removed": lambda frame: frame.iloc[5:],
    "label corrected": lambda frame: frame.assign(label=frame["label"].mask(frame.index == 10, "=1+1")),
}


@pytest.mark.parametrize("ids", ID_COLUMNS)
@pytest.mark.parametrize("edit", EDITS)
def test_answers_follow_their_rows(tmp_path, edit, ids):
    project = Project(tmp_path, ID_COLUMNS[ids](make_table()))
    (answers := project.run_audit().answers).record({10: 1})
    enter_answers(project.suspects, {20: "plain", 21: "keep"})  # not read until after the edit
    project.save_table(ID_COLUMNS[ids](EDITS[edit](make_table()[::-1])), sep=";", decimal=",")
    review, last = project.open_review(), 24 if edit == "rows removed" else 29
    assert review.get_checked() == {last - 10: 1, last - 20: 2, last - 21: 0}
    assert not any("not applied" in note for note in review.notes)
    assert review.answers.fingerprints.tolist() == answers.fingerprints[last::-1].tolist()


@pytest.mark.parametrize("ids", ID_COLUMNS)
def test_a_changed_row_keeps_its_answer_by_a_real_id_or_is_listed_and_asked_again(tmp_path, ids):
    project = Project(tmp_path, frame := ID_COLUMNS[ids](make_table()))
    project.open_review().answers.record({10: 1})
    project.save_table(frame.assign(x=frame["x"].mask(frame.index == 10, 9)))
    assert project.get_answers() == ({10: "=1+1"} if ids == "real" else {})
    if ids != "real":
        (listed,) = read_rows(project.out / "unmatched_answers.csv")
        assert (listed["your answer"], listed["row"], listed["x"]) == ("'=1+1", "12", str(frame["x"][10]))
        assert f"x: {frame['x'][10]}" in (project.out / "report.html").read_text("utf-8")
        assert (
            "may be this one" in (first := read_rows(project.suspects)[0])["so far"] and first["row"] == "12"
        )
    project.save_table(frame)
    assert project.get_answers() == {10: "=1+1"}
    assert ids == "real" or read_rows(project.out / "unmatched_answers.csv") == []


@pytest.mark.parametrize("ids", ID_COLUMNS)
def test_answers_survive_rounding_and_a_renamed_class(tmp_path, ids):
    project = Project(tmp_path, frame := ID_COLUMNS[ids](make_table()))
    project.open_review().answers.record({3: 2, 5: 0, 8: 2})
    project.save_table(frame.round(1))
    assert project.open_review().get_checked() == {3: 2, 5: 0, 8: 2}
    project.save_table(frame.replace({"plain": "a", CLASSES[0]: "b"})[::-1])
    assert project.get_answers() == {26: "a", 24: "b", 21: "a"}
    project.save_table(frame.replace({"plain": "=1+1"}))  # a merge is not a rename
    assert sorted(project.open_review().answers.get_state().conflicts) == [3, 5, 8]


@pytest.mark.parametrize("ids", ["none", "running", "prefixed"])
def test_another_file_with_the_same_running_numbers_gets_no_answers(tmp_path, ids):
    project = Project(tmp_path, ID_COLUMNS[ids](make_table()).assign(source="web", x=0))
    project.run_audit().answers.record(dict.fromkeys(range(20), 1))
    enter_answers(project.suspects, {25: "plain"})
    project.save_table(ID_COLUMNS[ids](make_table(seed=1)).assign(source="web", x=0))
    assert project.get_answers() == {} and len(read_rows(project.out / "unmatched_answers.csv")) == 21


def test_the_neighbour_of_a_deleted_row_is_not_taken_for_its_rounded_values(tmp_path):
    project = Project(tmp_path, frame := pd.DataFrame({"x": ["5.1", "5", "6.2", "7"], "label": list("aabb")}))
    project.open_review().answers.record({0: 1})
    project.save_table(frame[1:])
    assert project.open_review().answers.current() == ({}, 1)


def test_a_removed_column_leaves_answers_only_to_real_ids(tmp_path):
    for ids, expected in {"real": {10: 1}, "none": {}}.items():
        Review(bl.load_dataset(frame := ID_COLUMNS[ids](make_table())), tmp_path / ids).answers.record(
            {10: 1}
        )
        assert Review(bl.load_dataset(frame.drop(columns="x")), tmp_path / ids).get_checked() == expected


def test_answers_belong_to_their_label_column(tmp_path):
    project = Project(tmp_path, make_table().assign(second=lambda frame: frame["label"]))
    project.run_audit().answers.record({1: 0})
    enter_answers(project.suspects, {2: "=1+1"})
    project.options = {"label": "second"}
    (review := project.run_audit()).answers.record({1: 2})
    assert review.get_checked() == {1: 2} and "label column 'label', not applied: 2" in review.notes[-1]
    project.options = {}
    assert project.get_answers() == {1: CLASSES[0], 2: "=1+1"}


def test_answers_survive_a_spreadsheets_dates(tmp_path):
    days = pd.date_range("2024-01-05 10:30:15", periods=30)
    project = Project(tmp_path, frame := pd.DataFrame({"day": days, "label": list("ab") * 15}))
    project.open_review().answers.record({0: 1, 20: 1})
    for date_format in ("%m/%d/%Y %H:%M", "%d.%m.%y %H:%M"):
        project.save_table(frame[::-1], date_format=date_format)
        assert project.open_review().get_checked() == {29: 1, 9: 1}


def test_ignored_columns_reach_no_output(tmp_path):
    frame = make_table().assign(email=[f"person{k}@example.org" for k in range(30)])
    project = Project(tmp_path, frame)
    project.options = {"ignore": ["email", "id"]}
    review = project.run_audit()
    review.answers.record({1: 0, 2: 0})
    project.save_table(frame.drop(index=2))
    project.run_audit()
    outputs = [path.read_text("utf-8") for path in project.out.iterdir()]
    outputs.append(str(review.make_panel(FakeFindings(review)).screen))
    assert not [
        text for text in outputs if "example.org" in text or any(map(text.count, make_ids(range(30))))
    ]


def test_a_label_that_changes_to_a_third_class_is_asked_again(project):
    project.open_review().answers.record({0: 0})
    project.save_table(
        make_table().assign(label=lambda frame: frame["label"].mask(frame.index == 0, "plain"))
    )
    assert (
        project.get_answers() == {} and "has changed in the data" in read_rows(project.suspects)[0]["so far"]
    )


def test_identical_rows_keep_their_answers(tmp_path):
    frame = pd.DataFrame({"colour": list("rrrrgg"), "label": list("aaabbb")})
    project = Project(tmp_path, frame)
    project.run_audit().answers.record({1: 1, 2: 1, 5: 0})
    project.save_table(pd.concat([frame, frame[:1], frame[-1:]]))
    assert project.get_answers() == {1: "b", 2: "b", 5: "a"}
    project.save_table(pd.concat([frame.assign(label=list("aabbbb")), frame[:1], frame[-1:]]))
    assert project.get_answers() == {1: "b", 2: "b", 5: "a"}


def test_identical_rows_that_cannot_be_told_apart_are_asked_again(tmp_path):
    frame = pd.DataFrame({"colour": list("rrrgg"), "label": list("aaabb")})
    Review(bl.load_dataset(frame), tmp_path).answers.record({1: 1})
    for edited, candidates in [(frame[1:], [0, 1]), (frame[::-1].assign(size=range(5)), [2, 3, 4])]:
        state = Review(bl.load_dataset(edited), tmp_path).answers.get_state()
        assert (state.answers, list(state.conflicts), len(state.unmatched)) == ({}, candidates, 1)


@pytest.mark.parametrize("has_real_names", [True, False])
def test_an_image_keeps_its_answer_by_its_content_or_its_real_name(tmp_path, has_real_names):
    images, names = tmp_path / "images", make_ids(range(6)) if has_real_names else range(6)
    paths = [images / "aaabbb"[index] / f"{name}.png" for index, name in enumerate(sorted(names))]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), 10 * index).save(path)
    with pytest.raises(bl.InputError, match="inside the data"):
        Review(bl.load_dataset(images), images / "out")
    Review(bl.load_dataset(images), tmp_path / "out").answers.record({0: 1, 1: 1, 2: 0})
    paths[0].rename(images / "b/new name.png")
    Image.new("L", (5, 5), 99).save(paths[1])
    review = Review(bl.load_dataset(images), tmp_path / "out")
    answers = {images / review.data.ids[index]: label for index, label in review.get_checked().items()}
    assert answers == {images / "b/new name.png": 1, paths[2]: 0} | ({paths[1]: 1} if has_real_names else {})


def test_an_answer_follows_an_example_that_is_only_an_embedding(tmp_path):
    frame = pd.DataFrame({"vector": list(np.eye(4)), "label": list("abab")})
    Review(bl.load_dataset(frame), tmp_path).answers.record({0: 1})
    assert Review(bl.load_dataset(frame[::-1]), tmp_path).get_checked() == {3: 1}


def test_without_a_directory_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    review = Review(from_memory(np.eye(3)).with_labels(["a", "b", None]))
    review.answers.record({2: 1, 0: None})
    review.write(FakeFindings(review))
    assert (review.get_checked(), review.get_skipped(), list(tmp_path.iterdir())) == ({2: 1}, {0}, [])
    for answers in ({3: 0}, {-1: 0}, {0: 2}, {0: "a"}):
        with pytest.raises(bl.InputError):
            review.answers.record(answers)


@pytest.mark.parametrize(
    ("classes", "entered", "expected"),
    [
        (["007", "+1", "1.10"], ["7", "1", "1,1"], ["007", "+1", "1.10"]),
        (["1-2", "3-4", "True"], ["02-Jan", "03/04/27", "TRUE"], ["1-2", "3-4", "True"]),
        (["1.1", "1.10", "Keep"], ["[1.1]", "1.10", "(keep)"], ["1.1", "1.10", "Keep"]),
        (["a", "b", "Keep"], ["Keep", "(keep)", "[a]"], ["Keep", "b", "a"]),
    ],
)
def test_classes_that_a_spreadsheet_respells(tmp_path, classes, entered, expected):
    project = Project(tmp_path, make_table(classes=classes))
    project.run_audit()
    enter_answers(project.suspects, dict(enumerate(entered, 3)))
    assert project.get_answers() == dict(enumerate(expected, 3))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("TYPED", "1.1", r"write \[1.1\] or \[1.10\]"),
        ("TYPED", "keep", r"write \[Keep\] or \(keep\)"),
        ("TYPED", "Kepp", "did you mean 'Keep'"),
        ("k3-", "k4-", "newer banditlib"),
        (",key,", ",code,", "no column 'key'"),
    ],
)
def test_a_bad_spreadsheet_stops_the_run_and_is_left_alone(tmp_path, old, new, cause):
    project = Project(tmp_path, make_table(classes=["1.1", "1.10", "Keep"]))
    project.run_audit()
    enter_answers(project.suspects, {1: "TYPED", 2: "skip"})
    project.suspects.write_text(typed := project.suspects.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(bl.InputError, match=cause):
        project.run_audit()
    assert project.suspects.read_text("utf-8") == typed and '"answer"' not in project.log.read_text()


@pytest.mark.parametrize(("lost_bytes", "kept"), [(1, {1: 0, 2: 0, 3: 0}), (20, {1: 0, 3: 0})])
def test_a_log_that_was_truncated_still_takes_answers(project, lost_bytes, kept):
    project.open_review().answers.record({1: 0, 2: 0})
    project.log.write_bytes(project.log.read_bytes()[:-lost_bytes])
    project.open_review().answers.record({3: 0})
    assert project.open_review().get_checked() == kept
    assert ("truncated" in project.open_review().notes[-1]) == (2 not in kept)


def test_a_log_from_a_newer_version_is_rejected(project):
    project.log.write_text(json.dumps({"format": 4}))
    with pytest.raises(bl.InputError, match="line 1 is from a newer"):
        project.run_audit()


def test_a_moved_directory_is_not_recreated(project):
    review = project.open_review()
    project.out.rename(project.out.with_name("moved"))
    with pytest.raises(bl.InputError, match="was deleted"):
        review.answers.record({1: 0})
    assert not project.out.exists()


def test_a_log_that_is_deleted_while_in_use_is_reported(project):
    review = project.open_review()
    project.log.unlink()
    with pytest.raises(bl.InputError, match="was deleted or truncated"):
        review.answers.record({2: 0})


def test_a_full_disk_is_reported_as_such(project, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(bl.InputError, match=r"No space left on device\)$"):
        project.run_audit()


def test_corrected_labels_keep_the_class_names_that_run_no_formula(tmp_path):
    classes = ["+ve", "-ve (weak)", "@SUM(1)"]
    (project := Project(tmp_path, make_table(classes=classes))).run_audit()
    assert pd.read_csv(project.out / "corrected_labels.csv")["corrected"][3:6].tolist() == [
        *classes[:2],
        "'@SUM(1)",
    ]


def test_files_that_were_edited_are_kept(project):
    project.run_audit()
    assert not (project.out / "earlier").exists()
    changed = {
        name: (project.out / name).read_bytes() + b"\r\n"
        for name in ("suspects.csv", "corrected_labels.csv", "report.html")
    }
    for name, content in changed.items():
        (project.out / name).write_bytes(content)
    assert "'earlier/report-" in project.run_audit().notes[-1]
    assert {path.read_bytes() for path in (project.out / "earlier").iterdir()} == set(changed.values())


def test_outputs_that_cannot_or_must_not_be_written(project):
    (project.out / "report.html").unlink()
    (project.out / "report.html").mkdir()
    with pytest.raises(bl.InputError, match="cannot write in"):
        project.run_audit()
    path = project.path.rename(project.path.with_name("corrected_labels.csv"))
    with pytest.raises(bl.InputError, match="would be overwritten"):
        Review(bl.load_dataset(path), path.parent)


def test_no_cell_is_a_formula(project):
    for name in ("suspects.csv", "corrected_labels.csv"):
        cells = {cell for row in read_rows(project.out / name) for pair in row.items() for cell in pair}
        assert "'=1+1" in cells and not [cell for cell in cells if cell.startswith(("=", "@"))]
    names = ["-1", "+1.5", "-1+2", "@a", "'=x", "'tis", "a\rb"]
    written = [
        row[0] for row in csv.reader(format_csv(pd.DataFrame({"a": names})).decode().splitlines(True))
    ][1:]
    assert written[:4] == ["-1", "+1.5", "'-1+2", "'@a"] and list(map(unescape_cell, written)) == names


def test_a_directory_of_format_1_opens_whole_and_then_follows_edits(tmp_path):
    """Its spreadsheet has two unread answers, and shows one that the panel has since changed."""
    project = Project(tmp_path)
    shutil.copytree(FIXTURES / "audit-format-1", tmp_path, dirs_exist_ok=True)
    answers = {1: "3.0", 2: "2.0", 4: "3.0", 5: "1.0", 10: "2.0"}
    assert project.get_answers(tmp_path / "stale.csv") == answers
    assert project.open_review().get_skipped() == {3}
    project.save_table(pd.read_csv(project.path).assign(more=1.5))
    assert project.get_answers(tmp_path / "stale.csv") == answers


def test_keys_of_format_1_for_other_sources(tmp_path):
    (tmp_path / "libsvm").write_text("+1 1:0.5 9:2\n-1 9:3\n")
    np.savez(tmp_path / "vectors.npz", x=np.arange(12.0).reshape(4, 3), y=[0, 1, 0, 1])
    np.savez(tmp_path / "images.npz", x=np.arange(400.0).reshape(4, 10, 10), y=[0.0, 1, 0, 1])
    for name, key in [
        ("libsvm", "k1-b23786fdd592153c"),
        ("vectors.npz", "k1-1f947a981e5434aa"),
        ("images.npz", "k1-d75403ba96cf12e0"),
    ]:
        data, out = bl.load_dataset(tmp_path / name), tmp_path / key
        out.mkdir()
        record = {"format": 1, "key": key, "answer": data.classes[0], "source": "script"}
        (out / "answers.jsonl").write_text(json.dumps(record))
        assert Review(data, out).get_checked() == {1: 0}


def test_a_directory_of_format_2_opens_whole_and_then_follows_edits(tmp_path):
    """It has moved keys, a duplicate, a skip, an undo, a conflict, a removed row and two unread answers."""
    project = Project(tmp_path)
    shutil.copytree(FIXTURES / "audit-format-2", tmp_path, dirs_exist_ok=True)
    answers, log = {0: "bee", 1: "cow", 4: "ant", 5: "cow", 7: "ant", 21: "cow"}, project.log.read_bytes()
    assert project.get_answers(tmp_path / "stale.csv") == answers
    state = project.open_review().answers.get_state()
    assert (state.answers[2], list(state.conflicts), [a["answer"] for a in state.unmatched]) == (
        None,
        [6],
        ["ant"],
    )
    project.save_table(pd.read_csv(project.path).assign(more=1.5)[::-1])
    assert project.get_answers(tmp_path / "stale.csv") == {
        22 - index: name for index, name in answers.items()
    }
    assert project.log.read_bytes().startswith(log)


@pytest.mark.parametrize(
    "name", ["table.xlsx", "table.parquet", "table.jsonl", "vectors.npz", "sparse.libsvm", "images"]
)
def test_logs_of_format_2_for_other_sources(tmp_path, name):
    sources = FIXTURES / "audit-format-2/sources"
    shutil.copy(sources / f"{name}.answers.jsonl", tmp_path / "answers.jsonl")
    assert Review(bl.load_dataset(sources / name), tmp_path).answers.current() == ({1: 0, 2: 1}, 0)


def test_answers_that_format_2_moved_to_another_file_return_to_their_own(tmp_path):
    weeks = shutil.copytree(FIXTURES / "audit-format-2/weeks", tmp_path / "weeks")
    assert Review(bl.load_dataset(weeks / "week2.csv"), weeks).answers.current() == ({}, 4)
    assert Review(bl.load_dataset(weeks / "week1.csv"), weeks).get_checked() == dict.fromkeys(range(4), 0)


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_a_round_trip_through_libreoffice(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "share": rng.normal(size=30),
            "price": [f"{k % 7}.10" for k in range(30)],
            "paid": np.arange(30) % 2 == 0,
            "day": [f"1/{k % 9 + 1}/2024" for k in range(30)],
            "code": [f"00{k % 4}" for k in range(30)],
            "label": ["007", "1.10", "True"] * 10,
        }
    )
    project = Project(tmp_path, frame)
    project.run_audit().answers.record({0: 1, 1: 0})
    project.run_audit()
    rows = read_rows(project.suspects)
    write_rows(project.suspects, [rows[0] | {"answer": "007"}, rows[1] | {"answer": "1.10"}, *rows[2:]])
    before = project.path.read_text()
    office = ["soffice", f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}", "--headless"]
    options = [
        "--infilter=CSV:44,34,76,1,,1033,false,true",
        "--convert-to",
        "csv",
        "--outdir",
        tmp_path / "saved",
    ]
    subprocess.run([*office, *options, project.path, project.suspects], check=True, capture_output=True)
    for path in (project.path, project.suspects):
        shutil.copy(tmp_path / "saved" / path.name, path)
    assert "TRUE" in project.path.read_text() and "TRUE" not in before
    assert project.get_answers() == {0: "1.1", 1: "7", 2: "7", 3: "1.1"}

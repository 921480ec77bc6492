"""A table, an output directory and spreadsheet edits, for the tests of answers, the report and the panel."""

import csv
from types import SimpleNamespace

import numpy as np
import pandas as pd

import banditlib as bl
from banditlib.audit import page
from banditlib.audit.review import Review

CLASSES = ["<script>alert(1)</script>", "=1+1", "plain"]


class FakeFindings(SimpleNamespace):
    """Findings that flag every unanswered example, so that these tests depend on no model."""

    __hash__ = object.__hash__

    def __init__(self, review, flagged=None):
        data, answers = review.data, review.get_checked()
        labels, checked = data.labels.copy(), np.isin(np.arange(len(data)), list(answers))
        labels[list(answers)] = list(answers.values())
        flagged = ~checked & (labels >= 0) & (True if flagged is None else flagged)
        super().__init__(
            data=data,
            labels=labels,
            checked=checked,
            flagged=flagged,
            suggested=(labels - 1) % len(data.classes),
            score=np.full(len(data), 0.9),
            spot_check=np.zeros(len(data), bool),
            vectors=data.inputs.reshape(len(data), -1).astype(np.float32),
            can_judge=True,
            headline="Some labels are flagged.",
            details="Review them.",
            advice="",
            method="",
            notes=[],
            conflicts=[],
            used_columns=[*data.numbers, *data.categories],
        )

    def ask(self):
        return np.flatnonzero(self.flagged | self.spot_check)

    def pairs(self):
        pairs = pd.DataFrame({"label": self.labels, "suggested": self.suggested})[self.flagged]
        return pairs.value_counts().reset_index(name="examples")

    def confusion(self):
        return page.render_confusion(self)


def make_ids(indices):
    """Ids that are not running numbers."""
    return [f"{(index + 1) * 2654435761 % 2**24:06x}z" for index in indices]


def make_table(row_count=30, classes=CLASSES, seed=0):
    """Three separate clusters. Every tenth label is that of the next cluster."""
    clusters = np.arange(row_count) % 3
    labels = (clusters + (np.arange(row_count) % 10 == 0)) % 3
    points = 4 * np.eye(3)[clusters] + np.random.default_rng(seed).normal(0, 0.5, (row_count, 3))
    frame = pd.DataFrame(points.round(3), columns=["x", "<i>y", "@z"])
    return frame.assign(id=make_ids(range(row_count)), label=np.array(classes)[labels])


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, delimiter=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def enter_answers(path, answers, target=None, column="answer", delimiter=","):
    """Enter answers by row index of the input, reverse the rows, and save."""
    rows = [row | {column: answers.get(int(row["row"]) - 2, row[column])} for row in read_rows(path)]
    write_rows(target or path, rows[::-1], delimiter)


class Project:
    def __init__(self, directory, frame=None):
        self.path, self.out, self.copy = directory / "data.csv", directory / "out", directory / "copy.csv"
        self.suspects, self.log = self.out / "suspects.csv", self.out / "answers.jsonl"
        self.options = {}
        self.save_table(make_table() if frame is None else frame)

    def save_table(self, frame, **options):
        frame.to_csv(self.path, index=False, **options)

    def open_review(self, corrections=None):
        return Review(bl.load_dataset(self.path, **self.options), self.out, corrections)

    def run_audit(self, corrections=None):
        review = self.open_review(corrections)
        review.write(FakeFindings(review))
        return review

    def get_answers(self, corrections=None):
        """Run the audit, and return the class name for each answered row."""
        review = self.run_audit(corrections)
        return {index: review.data.classes[label] for index, label in review.get_checked().items()}

"""Random sequences of user actions and crashes, against a reference record of what was answered."""

import contextlib
import itertools
import os
import shutil
from collections import Counter
from random import Random

import pandas as pd
import pytest
from reviewing import FakeFindings, Project, make_ids, read_rows, write_rows

import banditlib as bl
from banditlib.audit import page
from banditlib.audit.review import Review

CLASSES = ["007", "1.10", "cat"]
SEED_COUNT = int(os.environ.get("BANDITLIB_STORIES", 8))


class Killed(BaseException):
    pass


class Simulation:
    """An example is identified by its index in `frame`, which is never saved."""

    def __init__(self, directory, seed):
        self.rng, self.id_type = Random(seed), ["none", "real", "running", "prefixed"][seed % 4]
        self.counter, self.csv_options = itertools.count(), {}
        self.frame = self.renumber(self.make_rows(9))
        self.project = Project(directory, self.frame)
        self.given = {}  # each example's answers, in the order in which they were given
        # Examples that were answered in a spreadsheet which did not show their last answer.
        self.uncertain = set()
        self.corrected = set()  # examples whose label was corrected in the input
        self.unshown = {}  # for each spreadsheet, the examples that were answered since it was written
        self.examples = {}  # the example that each key in a spreadsheet was written for
        self.panel = self.panel_index = None
        self.rerun()

    def make_rows(self, count):
        index = list(itertools.islice(self.counter, count))
        columns = {
            "size": [k / 7 for k in index],
            "paid": [k % 2 == 0 for k in index],
            "source": "web",
            "label": [CLASSES[k % 3] for k in index],
            "second": [CLASSES[k // 2 % 3] for k in index],
        }
        return pd.DataFrame(columns | ({"id": make_ids(index)} if self.id_type == "real" else {}), index)

    def renumber(self, frame):
        template = {"running": "{}", "prefixed": "T-{:03}"}.get(self.id_type)
        return frame.assign(id=[template.format(k + 1) for k in range(len(frame))]) if template else frame

    def record(self, example, name, spreadsheet=None):
        self.given.setdefault(example, []).append(name)
        (self.uncertain.add if example in self.unshown.get(spreadsheet, ()) else self.uncertain.discard)(
            example
        )
        for examples in self.unshown.values():
            examples.add(example)

    def open_review(self):
        return self.project.open_review(self.project.copy if self.project.copy in self.unshown else None)

    def answer_in_script(self):
        review, index = self.open_review(), self.rng.randrange(len(self.frame))
        name = self.rng.choice([*CLASSES, None])
        review.answers.record({index: name and review.data.classes.index(name)})
        self.record(self.frame.index[index], name)

    def use_panel(self):
        """The panel stays open while the spreadsheets and the input change."""
        if self.panel is None or self.rng.random() < 0.2:
            review = self.open_review()
            self.panel, self.panel_index = review.make_panel(FakeFindings(review)), self.frame.index
        self.open_review()  # reads a copy that is newer than the panel
        index, label = self.rng.randrange(len(self.panel_index)), self.rng.randrange(3)
        action = self.rng.choice(["answer", "answer", "skip", "undo"])
        self.panel.handle_action("visit", self.panel.screen["number"], index)
        is_new = self.panel.screen["remark"] is None
        self.panel.handle_action(
            "skip" if action == "skip" else "answer",
            self.panel.screen["number"],
            None if action == "skip" else label,
        )
        assert not self.panel.screen["warning"]
        if action == "undo":
            self.panel.handle_action("undo", self.panel.screen["number"])
        elif action == "answer" or is_new:
            self.record(self.panel_index[index], self.panel.classes[label] if action == "answer" else None)

    def answer_in_spreadsheet(self):
        path = self.rng.choice(list(self.unshown))
        rows, name = read_rows(path), self.rng.choice([*CLASSES, None])
        row = self.rng.choice(rows)
        if not row["answer"]:
            row["answer"] = {"007": "7", "1.10": "1.1", None: "skip"}.get(name, name)
            self.rng.shuffle(rows)
            write_rows(path, rows)
            self.record(self.examples[row["key"]], name, path)
            if len(self.unshown) > 1:  # which of two spreadsheets was edited first is not recorded
                self.uncertain.add(self.examples[row["key"]])

    def copy_spreadsheet(self):
        if self.project.copy not in self.unshown:
            shutil.copy(self.project.suspects, self.project.copy)
            self.unshown[self.project.copy] = set(self.unshown[self.project.suspects])

    def overwrite_spreadsheet_with_copy(self):
        if self.project.copy in self.unshown:
            self.rerun()
            shutil.copy(self.project.copy, self.project.suspects)
            self.unshown[self.project.suspects] = set(self.unshown[self.project.copy])
            self.uncertain |= {
                self.examples[row["key"]] for row in read_rows(self.project.copy) if row["answer"]
            }

    def edit_input(self):
        frame, edit = self.frame, self.rng.choice(["sort", "append", "delete", "column", "save", "correct"])
        if edit == "sort":
            frame = frame.sample(frac=1, random_state=self.rng.randrange(99))
        elif edit == "append":
            frame = self.renumber(pd.concat([self.make_rows(1), frame]))
        elif edit == "delete":
            frame = self.renumber(frame.drop(index=self.rng.choice(list(frame.index))))
        elif edit == "column":
            frame = frame.assign(**{f"more {frame.shape[1]}": 0.5}).iloc[:, ::-1]
        elif edit == "save":
            self.csv_options = self.rng.choice([{}, {"sep": ";", "decimal": ","}, {"float_format": "%.9g"}])
            frame = frame.assign(paid=frame["paid"].astype(str).str.upper())
        else:  # at the source, as it was answered
            corrections = {k: names[0] for k, names in self.given.items() if len(names) == 1 and names[0]}
            frame = frame.assign(label=[corrections.get(k, label) for k, label in frame["label"].items()])
        if frame["label"].nunique() == len(CLASSES) and frame["second"].nunique() > 1:
            self.corrected |= set(frame.index[frame["label"] != self.frame["label"].reindex(frame.index)])
            self.frame = frame
            self.project.save_table(frame, **self.csv_options)

    def audit_another_file(self):
        """With the same name, columns and running numbers."""
        self.project.save_table(self.renumber(self.make_rows(len(self.frame))))
        assert self.open_review().answers.get_state().answers == {}
        self.project.save_table(self.frame, **self.csv_options)

    def audit_second_label(self):
        review = Review(bl.load_dataset(self.project.path, "second"), self.project.out)
        answers = review.answers.get_state().answers
        assert all(self.frame.index[index] % 2 == 0 and label == 0 for index, label in answers.items())
        review.answers.record({index: 0 for index, k in enumerate(self.frame.index) if k % 2 == 0})

    def rerun(self, killed_at_file=-1):
        review, replace, steps = self.open_review(), os.replace, itertools.count(1)
        inode = self.project.suspects.exists() and self.project.suspects.stat().st_ino

        def replace_or_raise(*paths):
            if next(steps) == killed_at_file:
                raise Killed
            replace(*paths)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(type(self.project.path), "replace", replace_or_raise)
            patch.setattr(page, "MAX_CARDS", 0)
            review.write(FakeFindings(review))
        if self.project.suspects.stat().st_ino != inode:
            self.unshown[self.project.suspects] = set()
            self.examples |= {
                r["key"]: self.frame.index[int(r["row"]) - 2] for r in read_rows(self.project.suspects)
            }

    def kill_run(self):
        self.rerun(self.rng.randrange(1, 4))
        with self.project.log.open("a") as log:
            log.write('{"format": 3, "key": "k3-')

    def check_answers(self):
        review = self.open_review()
        state = review.answers.get_state()
        applied = {
            self.frame.index[i]: k if k is None else review.data.classes[k] for i, k in state.answers.items()
        }
        # First, no answer changes another row.
        assert all(name in self.given.get(example, []) for example, name in applied.items())
        for index, example in enumerate(self.frame.index):
            if not (names := self.given.get(example)):
                continue
            if example not in applied:
                assert index in state.conflicts and len(set(names)) > 1
                assert example in self.uncertain | self.corrected
            elif example not in self.uncertain:
                assert applied[example] == names[-1]
            elif names[-1]:  # a skip never replaces an answer that it did not show
                assert applied[example] == names[-1] or None in names
        deleted = {k: names[-1] for k, names in self.given.items() if k not in self.frame.index}
        listed = {
            (round(7 * float(a["values"]["size"].replace(",", "."))), a["answer"]) for a in state.unmatched
        }
        assert {k for k, _ in listed} <= set(deleted)
        assert {(k, name) for k, name in deleted.items() if name and k not in self.uncertain} <= listed


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_an_answer_changes_only_its_row_and_the_last_applies_or_is_asked_again(tmp_path, seed):
    simulation = Simulation(tmp_path, seed)
    weights = {
        simulation.answer_in_script: 2,
        simulation.use_panel: 4,
        simulation.answer_in_spreadsheet: 7,
        simulation.edit_input: 5,
        simulation.audit_another_file: 1,
        simulation.audit_second_label: 1,
        simulation.rerun: 2,
        simulation.copy_spreadsheet: 1,
        simulation.overwrite_spreadsheet_with_copy: 1,
        simulation.kill_run: 1,
        simulation.check_answers: 2,
    }
    for step in simulation.rng.choices(list(weights), list(weights.values()), k=30):
        step()
    simulation.check_answers()
    assert simulation.given


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_among_identical_rows_an_answer_changes_an_equal_row_or_is_listed(tmp_path, seed):
    rng = Random(seed)

    def make_rows(count):
        rows = [(rng.choice("rgb"), label, "") for label in rng.choices("ab", k=count)]
        return pd.DataFrame(rows, columns=["colour", "label", "answer"])

    frame, versions, correction_count = make_rows(24), {}, 0
    for _ in range(8):
        review = Review(bl.load_dataset(frame[["colour", "label"]]), tmp_path)
        state = review.answers.get_state()
        applied = pd.Series({index: "ab"[label] for index, label in state.answers.items()}, dtype=str)
        # Opposite corrections can restore an earlier table exactly, and then its answers apply again.
        version = tuple(sorted(frame["colour"] + frame["label"]))
        is_restored = versions.setdefault(version, correction_count) != correction_count
        rows = frame["colour"] + frame["label"]
        changes = Counter(
            rows[index] + name for index, name in applied.items() if name != frame["label"][index]
        )
        assert changes <= Counter(rows + frame["answer"]) or is_restored
        assert len(applied) + len(state.unmatched) == frame["answer"].ne("").sum()
        index, label, edit = (
            rng.randrange(len(frame)),
            rng.randrange(2),
            rng.choice(["sort", "append", "correct"]),
        )
        if index not in applied and not frame["answer"][index]:
            review.answers.record({index: label})
            frame.loc[index, "answer"] = "ab"[label]
        if edit == "sort":
            frame = frame.sample(frac=1, random_state=seed, ignore_index=True)
        elif edit == "append":
            frame = pd.concat([frame, make_rows(2)], ignore_index=True)
        else:
            correction_count += sum(frame["answer"].ne("") & frame["answer"].ne(frame["label"]))
            frame["label"] = frame["label"].mask(frame["answer"].ne(""), frame["answer"])

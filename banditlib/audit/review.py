"""The output directory: the log of answers, the spreadsheet for entering them, the labels and the report."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from banditlib.audit import page, spreadsheet
from banditlib.audit.answers import Answers
from banditlib.audit.loading import Dataset, excel, names, values
from banditlib.data.sources import compute_digest
from banditlib.errors import InputError
from banditlib.files import atomic_write
lazy from banditlib.audit.panel import Panel

if TYPE_CHECKING:
    from banditlib.audit.findings import Findings

SUSPECTS, LABELS, UNMATCHED = spreadsheet.SUSPECTS, "corrected_labels.csv", "unmatched_answers.csv"
REPORT, NOTEBOOK, LOG, DIGESTS = "report.html", "audit.ipynb", "answers.jsonl", ".written"
MAX_SPREADSHEET_COLUMNS = 30
type PathLike = str | os.PathLike[str] | None


class Review:
    """Keeps the answers about `data` in the directory `out`, or in memory if that is None.

    Answers in that directory's suspects.csv and suspects.xlsx are read; `corrections` names another copy.
    """

    def __init__(self, data: Dataset, out: PathLike = None, corrections: PathLike = None):
        self.data, self.out = data, None if out is None else Path(out).expanduser().resolve()
        self.command, self._backups = "", list[str]()  # the report shows `command` as the way to run again
        paths = [self.out / f"suspects{suffix}" for suffix in (".csv", *excel.SUFFIXES)] if self.out else []
        if corrections:
            paths.append(Path(corrections).expanduser().resolve())
            if not paths[-1].is_file():
                raise InputError(f"corrections: there is no such file as {paths[-1]}")
        spreadsheets = {path.name if path.parent == self.out else str(path): path for path in paths}
        with self._translate_errors():
            if self.out:
                _check_directory(self.out, data.path)
                self.out.mkdir(parents=True, exist_ok=True)
            self.answers = Answers(data, self.out and self.out / LOG, spreadsheets)
            self.answers.read_spreadsheets()

    def get_checked(self) -> dict[int, int]:
        """The class index of each answered row, with what the spreadsheets contain now."""
        with self._translate_errors():
            self.answers.read_spreadsheets()
        return {
            index: label for index, label in self.answers.get_state().answers.items() if label is not None
        }

    def get_skipped(self) -> set[int]:
        return {index for index, label in self.answers.get_state().answers.items() if label is None}

    @property
    def notes(self) -> list[str]:
        """How the data and the spreadsheets were read, and which answers and edits are not applied."""
        state, corrupt = self.answers.get_state(), self.answers.log.corrupt_lines
        backups, lines = names.format_names(self._backups), names.format_names(corrupt)
        remarks = {
            f"Edited files were replaced, and are kept as {backups}.": self._backups,
            f"Lines of {LOG} that are truncated or corrupt are skipped: {lines}.": corrupt,
            **{
                f"Answers for the label column {name!r}, not applied: {count:,}.": count
                for name, count in state.other_columns.items()
            },
            f"Answers that match no row, not applied: {len(state.unmatched):,}. "
            f"{UNMATCHED} lists them.": state.unmatched,
            f"Rows whose answer is uncertain, not applied: {len(state.conflicts):,}. "
            f"Answer again at the top of {SUSPECTS}.": state.conflicts,
        }
        spreadsheet_notes = filter(None, self.answers.spreadsheet_notes.values())
        return [
            *self.data.notes,
            *spreadsheet_notes,
            *(remark for remark, applies in remarks.items() if applies),
        ]

    def get_questions(self, findings: Findings) -> list[int]:
        """The rows to offer: uncertain answers, suspects and spot checks, then rows without a label."""
        unlabelled = np.flatnonzero(findings.labels < 0).tolist()
        return list(
            dict.fromkeys([*self.answers.get_state().conflicts, *findings.ask().tolist(), *unlabelled])
        )

    def make_panel(self, findings: Findings) -> Panel:
        return Panel(findings, self.answers, self.get_questions(findings))

    def write(self, findings: Findings) -> None:
        """Write the CSV files and report.html, if there is an output directory."""
        if self.out is None:
            return
        with self._translate_errors():
            self.answers.read_spreadsheets()  # answers may have been entered during the search
            content = spreadsheet.format_csv(self._make_spreadsheet(findings))
            self.answers.read_spreadsheets()  # and once more directly before the spreadsheet is replaced
            self._replace(self.out / SUSPECTS, content)
            self.answers.commit_spreadsheet()
            corrected = np.array([*self.data.classes, ""], object)[findings.labels]
            labels = self._make_rows(
                findings, np.arange(len(self.data)), corrected=corrected, checked=findings.checked
            )
            self._replace(self.out / LABELS, spreadsheet.format_csv(labels, spreadsheet.ACTIVE_FORMULA))
            state = self.answers.get_state()
            if state.unmatched or (self.out / UNMATCHED).exists():
                rows = [
                    {"your answer": a["answer"], "former label": a["label"]} | a["values"]
                    for a in state.unmatched
                ]
                frame = pd.DataFrame(rows or {"your answer": []})
                self._replace(self.out / UNMATCHED, spreadsheet.format_csv(frame))
            report = page.render_report(
                findings, self.get_questions(findings), state, self.notes, self.command
            )
            self._replace(self.out / REPORT, report.markup.encode(errors="replace"))

    def is_edited(self, path: Path) -> bool:
        """Whether `path` exists with content that no audit wrote."""
        digests = path.with_name(DIGESTS)
        return path.exists() and not (
            digests.exists() and compute_digest(path.read_bytes()) in digests.read_text()
        )

    def write_file(self, path: Path, content: bytes) -> None:
        with path.with_name(DIGESTS).open("a") as digests:
            print(compute_digest(content), file=digests)
        with atomic_write(path) as file:
            file.write(content)

    def _replace(self, path: Path, content: bytes) -> None:
        """Write `path`, after copying an edited file to earlier/."""
        if self.is_edited(path):
            name = f"earlier/{path.stem}-{compute_digest(edited := path.read_bytes())}{path.suffix}"
            with atomic_write(path.parent / name) as file:
                file.write(edited)
            self._backups.append(name)
        self.write_file(path, content)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = (
                "; close the file if a spreadsheet has it open" if isinstance(error, PermissionError) else ""
            )
            raise InputError(f"cannot write in {self.out} ({error}){advice}") from error

    def _make_spreadsheet(self, findings: Findings) -> pd.DataFrame:
        """The column `answer` is empty, so that whatever it contains later was entered by a user."""
        state, table = self.answers.get_state(), self.data.raw_table
        rows = list(dict.fromkeys([*self.get_questions(findings), *sorted(state.answers)]))
        remarks = page.format_remarks(self.data, state)
        indices = np.array(rows, int)
        frame = self._make_rows(
            findings, indices, answer="", **{spreadsheet.EARLIER: [remarks.get(i, "") for i in rows]}
        )
        frame["listed as"] = [page.get_kind(findings, i) for i in rows]
        frame["key"] = self.answers.make_cells(rows)
        reserved = set(map(names.normalize_name, frame.columns))
        for field in list(table.schema)[:MAX_SPREADSHEET_COLUMNS]:
            if field.name not in self.data.id_columns[:1] and values.is_scalar(field.type):
                heading = f"your {field.name}" if names.normalize_name(field.name) in reserved else field.name
                frame[heading] = values.to_text(table[field.name].take(indices)).to_pandas()
        return frame

    def _make_rows(self, findings: Findings, indices: np.ndarray, **extra: object) -> pd.DataFrame:
        data, classes = self.data, np.array([*self.data.classes, ""], object)
        # No other class is suggested where the label itself is the most probable.
        has_suggestion = findings.flagged | (
            findings.can_judge & ((findings.score > 0.5) | (findings.labels < 0))
        )
        return pd.DataFrame(
            {
                data.id_name: data.ids[indices],
                **({} if data.id_values is None else {"id": data.id_values[indices]}),
                "label": classes[data.labels[indices]],
                "suggested": classes[np.where(has_suggestion, findings.suggested, findings.labels)[indices]],
                **extra,
                "score": findings.score[indices].astype(float).round(4),
                "flagged": findings.flagged[indices],
            }
        )


def _check_directory(out: Path, source: Path | None) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a directory")
    if source and out.is_relative_to(source):
        raise InputError(f"--out {out} is inside the data; choose another directory")
    if (
        source
        and source.parent == out
        and (source.name in (LABELS, UNMATCHED, LOG) or source.stem == "suspects")
    ):
        raise InputError(
            f"{source} would be overwritten or read as answers; choose another directory with --out"
        )

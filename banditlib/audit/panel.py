"""The Jupyter panel that steps through the rows to review."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from banditlib.audit import page
from banditlib.audit.answers import Answers
from banditlib.errors import InputError

if TYPE_CHECKING:
    from banditlib.audit.findings import Findings

_MAX_LISTED_ANSWERS = 200


class Panel(anywidget.AnyWidget):
    """Keep, change or skip one label at a time. Each answer is on disk before the next example shows."""

    _esm = (Path(__file__).with_name("templates") / "panel.js").read_text("utf-8")
    _css = (Path(__file__).with_name("templates") / "panel.css").read_text("utf-8")
    classes: traitlets.List[str] = traitlets.List().tag(sync=True)
    screen = traitlets.Dict().tag(sync=True)  # one value, so that its parts are always consistent

    def __init__(self, findings: Findings, answers: Answers, questions: list[int]):
        super().__init__(classes=findings.data.classes)
        self._findings, self._answers, self._cursor = findings, answers, 0
        self._history: list[tuple[int, list[str]]] = []  # each step's row, and the ids that Undo retracts
        warning, given = self._read_spreadsheets(), answers.get_state().answers
        self._queue = sorted((i for i in questions if given.get(i) is None), key=given.__contains__)
        self.on_msg(lambda _, message, __: self.handle_action(**message))
        self._update_screen(warning)

    def handle_action(self, action: str, screen: int, value: int | None = None) -> None:
        """Apply "answer", "skip", "undo", "visit" or "move", unless `screen` is no longer the current one."""
        if screen != self.screen["number"]:
            return
        warning, index = self._read_spreadsheets(), self._get_row()
        remarks = page.format_remarks(self._findings.data, self._answers.get_state())
        try:
            if (
                action in ("answer", "skip")
                and index is not None
                and remarks.get(index) != self.screen["remark"]
            ):
                warning = (
                    "Nothing was saved: this example's answer has changed elsewhere. Answer again, or skip."
                )
            elif action in ("answer", "skip") and index is not None:
                is_logged = action == "answer" or index not in remarks  # a skip never replaces an answer
                self._history.append(
                    (index, self._answers.record({index: value}, "panel") if is_logged else [])
                )
                self._cursor += 1
            elif action == "undo" and self._history:
                self._answers.retract(self._history[-1][1])
                self._cursor = self._queue.index(self._history.pop()[0])
            elif action == "visit" and value is not None:
                self._queue[self._cursor : self._cursor] = [] if value in self._queue else [value]
                self._cursor = self._queue.index(value)
            elif action == "move" and value is not None:
                self._cursor = min(max(self._cursor + value, 0), len(self._queue))
        except (OSError, InputError) as error:
            warning = f"The answer could not be saved: {error}"
        self._update_screen(warning)

    def _get_row(self) -> int | None:
        return self._queue[self._cursor] if self._cursor < len(self._queue) else None

    def _read_spreadsheets(self) -> str:
        """Returns a warning if a spreadsheet is unreadable, or else ""."""
        try:
            self._answers.read_spreadsheets()
        except (OSError, InputError) as error:
            return f"The answers in a spreadsheet are not shown: {error}"
        return ""

    def _update_screen(self, warning: str) -> None:
        data, state, index = self._findings.data, self._answers.get_state(), self._get_row()
        remarks = page.format_remarks(data, state)
        saved = f"Answers saved: {sum(label is not None for label in state.answers.values()):,}."
        screen: dict[str, Any] = {
            "number": self.screen.get("number", 0) + 1,
            "status": f"Nothing is left to review. {saved} Run the audit again to use them.",
            "warning": warning,
            "earlier": [
                [i, f"{page.format_location(data, i)}: {remarks[i]}"]
                for i in list(remarks)[::-1][:_MAX_LISTED_ANSWERS]
            ],
            "undo": bool(self._history),
        }
        if index is not None:
            screen |= {
                "status": f"Example {self._cursor + 1:,} of {len(self._queue):,}. {saved}",
                "card": page.render_cards(self._findings, [index], remarks).markup,
                "remark": remarks.get(index),
                "label": int(data.labels[index]),
                "suggested": int(self._findings.suggested[index]),
            }
        self.screen = screen

    def __repr__(self) -> str:
        return "<The review panel: run this notebook in JupyterLab to use it>"

"""One data set under review: score it, collect answers, learn from them, and return it cleaned."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from banditlib.audit.findings import Findings
from banditlib.audit.loading import Dataset, from_memory, load_dataset
from banditlib.audit.loading.names import format_names
from banditlib.audit.review import PathLike, Review
from banditlib.audit.scoring import ScoredDataset, ScoringOptions, read_column_options
from banditlib.audit.spot_checks import SpotChecks
from banditlib.audit.spreadsheet import ClassNameResolver
from banditlib.errors import InputError
lazy from banditlib.audit.panel import Panel


class Audit:
    """Finds the labels that are worth a review, and learns from the answers.

    Parameters
    ----------
    data : Dataset, DataFrame or path
        A `Dataset`, or anything that `load_dataset` reads.
    out : path, optional
        The directory for answers and results. Without it they are kept in memory.
    corrections : path, optional
        A copy of suspects.csv with more answers.
    label : str or int, optional
        The label column, as for `load_dataset`.
    encoder : str or path, optional
        For images or text: a name on the Hugging Face hub, a directory, or "none".
    groups : str or array-like of shape (n,), optional
        A column, or values: rows with equal values stay in one fold. By default repeated id columns do that.
    keep : sequence of str, default ()
        Columns to use even if they predict the label implausibly well.
    assume_noise : bool, optional
        True if some labels are known to be errors: more are flagged, and `noise_rate` is estimated before
        any answer. False if the labels may be outcomes that the features cannot predict. By default tables
        are flagged as for False, and images, texts and embeddings as for True, both without a rate.

    Raises
    ------
    InputError
        If `data` cannot be read, an option names no column, or `out` cannot be used.

    Examples
    --------
    >>> import banditlib as bl
    >>> from sklearn.datasets import load_iris
    >>> frame = load_iris(as_frame=True).frame
    >>> frame.loc[7, "target"] = 2
    >>> audit = bl.Audit(frame, label="target")
    >>> audit.answer({7: 0})
    >>> int(audit.cleaned().loc[7, "target"])
    0
    """

    def __init__(
        self,
        data: Any,
        out: PathLike = None,
        corrections: PathLike = None,
        *,
        label: str | int | None = None,
        encoder: PathLike = None,
        groups: Any = None,
        keep: Sequence[str] = (),
        assume_noise: bool | None = None,
    ):
        self.data = data if isinstance(data, Dataset) else load_dataset(data, label)
        self._options = ScoringOptions(
            None if encoder is None else os.fspath(encoder), groups, keep, assume_noise
        )
        read_column_options(self.data, self._options)  # fails before anything is written
        self.review = Review(self.data, out, corrections)
        self.out, self.answers = self.review.out, self.review.answers
        self.findings: Findings | None = None
        self._scored: ScoredDataset | None = None
        self._used_answers: tuple[dict[int, int], set[int]] = {}, set()

    def run(self, epochs: int | None = None, seed: int | None = None, progress: bool = True) -> Findings:
        """Score the labels with every answer so far, and write the files. Only the first run fits models.

        Parameters
        ----------
        epochs : int, optional
            Of the network that tables over 12,000 rows get. By default 12, or as in the last run.
        seed : int, optional
            Seeds the models and the spot checks. By default 0, or as in the last run.
        progress : bool, default True
            Whether encoding shows a progress bar.
        """
        epochs = self._options.epochs if epochs is None else epochs
        seed = self._options.seed if seed is None else seed
        if self._scored is None or (self._options.epochs, self._options.seed) != (epochs, seed):
            options = self._options._replace(epochs=epochs, seed=seed, progress=progress)
            self._scored, self._options = ScoredDataset(self.data, options), options
        scored = self._scored
        self._used_answers = self.review.get_checked(), self.review.get_skipped()
        spot_checks = SpotChecks(scored.predictions, scored.scores.log_odds, self.answers.fingerprints, seed)
        self.findings = Findings(scored, spot_checks, *self._used_answers)
        self.review.write(self.findings)
        return self.findings

    def has_new_answers(self) -> bool:
        """Return whether the answers differ from those that the last run used."""
        return (self.review.get_checked(), self.review.get_skipped()) != self._used_answers

    def _get_current_findings(self) -> Findings:
        return self.run() if self.findings is None or self.has_new_answers() else self.findings

    def ask(self, k: int) -> np.ndarray:
        """Return the `k` positions that are most worth checking now: suspects and spot checks."""
        return self._get_current_findings().ask(k)

    def answer(
        self, answers: Mapping[Any, object], *, by: Literal["position", "index"] | None = None
    ) -> None:
        """Record the true class of some examples.

        Parameters
        ----------
        answers : mapping
            From a row to its class. None skips the row.
        by : {"position", "index"}, optional
            Whether the keys are zero-based positions, as from `ask`, or labels of the DataFrame's index, as
            in the column `example` of `find_suspects`. It is needed only if both readings are possible and
            select different rows.

        Raises
        ------
        InputError
            If a key is no row or is ambiguous, or a value is no class. Nothing is recorded then.
        """
        rows, names = zip(*pairs, strict=True) if (pairs := list(answers.items())) else ((), ())
        resolver = ClassNameResolver(self.data.classes)
        labels = [None if name is None else resolver.get_index(str(name)) for name in names]
        if -1 in labels:
            raise InputError(
                f"{names[labels.index(-1)]!r} is not one of the classes {format_names(self.data.classes)}"
            )
        self.answers.record(dict(zip(_resolve_rows(self.data.index, list(rows), by), labels, strict=True)))

    def panel(self) -> Panel:
        """Return a JupyterLab panel for answering the questions of the last run."""
        return self.review.make_panel(self.findings or self.run())

    @property
    def notes(self) -> list[str]:
        """How the data was read, and whether any answers do not fit it."""
        return self.review.notes

    def cleaned(self, drop_flagged: bool = False) -> pd.DataFrame:
        """Return the data with the answers applied, keeping its index, columns and dtypes.

        Parameters
        ----------
        drop_flagged : bool, default False
            Whether to omit the flagged rows. A suggestion never replaces a label.
        """
        findings = self._get_current_findings()
        frame = self.data.to_frame(findings.labels)
        return frame[~findings.flagged] if drop_flagged else frame

    def predict(self, features: Any) -> np.ndarray:
        """Return the classes of new examples, in the type of the labels.

        The models learn from the answers and from the labels that are not flagged.

        Parameters
        ----------
        features : DataFrame, array, list of str or Dataset
            With the columns of the audited data.

        Raises
        ------
        InputError
            If `features` lacks a column, or has images where the data has none or the reverse.
        """
        findings = self._get_current_findings()
        assert self._scored is not None
        new_data = features if isinstance(features, Dataset) else from_memory(features, like=self.data)
        if (new_data.pictures is None) != (self.data.pictures is None):
            raise InputError("features must have images if and only if the audited data has images")
        rows = np.flatnonzero((findings.labels >= 0) & ~findings.flagged)
        class_indices = self._scored.validation.predict_classes(new_data, rows, findings.labels[rows])
        return self.data.decode_labels(class_indices).to_numpy()


def _resolve_rows(index: pd.Index, keys: list[Any], by: str | None) -> list[int]:
    """Return the positions of `keys`, which are all positions or all labels of `index`."""
    if by not in ("position", "index", None):
        raise InputError(f'by must be "position", "index" or None, got {by!r}')
    is_position = [
        type(key) is not bool and isinstance(key, int | np.integer) and 0 <= key < len(index) for key in keys
    ]
    key_index = pd.Index(keys, dtype=object, tupleize_cols=False)
    label_positions = index.to_flat_index().get_indexer_for(key_index).tolist()
    as_positions, as_labels = (
        by != "index" and all(is_position),
        by != "position" and -1 not in label_positions,
    )
    if as_positions and as_labels and label_positions != keys:
        raise InputError(
            "the keys of answers select different rows as positions and as index labels; pass "
            'by="position" for keys from ask(), or by="index" for the column "example" of find_suspects'
        )
    if as_positions:
        return [int(key) for key in keys]
    if as_labels and len(label_positions) == len(keys):
        return label_positions
    if as_labels:
        raise InputError('the index has repeated labels; pass positions, with by="position"')
    if by == "index":
        raise InputError(f"the key {key_index[~key_index.isin(index)][0]!r} of answers is not in the index")
    alternative = "" if by else ", and the keys are not all in the index"
    raise InputError(
        f"the key {keys[is_position.index(False)]!r} of answers is not a position from 0 to "
        f"{len(index) - 1}{alternative}"
    )

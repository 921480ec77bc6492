"""From a data set to a score for each label, before any answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.utils import _safe_indexing
from sklearn.utils.multiclass import type_of_target

from banditlib.audit import leaks, models
from banditlib.audit.features import Features
from banditlib.audit.groups import find_groups, read_groups
from banditlib.audit.loading import Dataset, limits
from banditlib.audit.loading.names import format_names
from banditlib.errors import InputError, require_count
from banditlib.label_errors import LabelErrorScores, TopKPredictions, score_label_errors

MAX_PROBABILITY_CELLS = 200_000_000  # examples times classes
CANNOT_JUDGE = "These labels cannot be judged: the features predict them no better than chance."


class ScoringOptions(NamedTuple):
    """The parameters of `Audit` and `find_suspects` that determine the scores."""

    encoder: str | None = None
    groups: Any = None
    keep: Sequence[str] = ()
    assume_noise: bool | None = None
    epochs: int | None = None
    seed: int = 0
    progress: bool = True
    model: Any = None  # replaces the built-in models
    model_inputs: Any = None  # replaces the encoded features as the inputs of `model`


class CrossValidation:
    """The features and groups of `data`, and out-of-fold predictions, which are computed on first use.

    Only one row of each set of copies is modelled, and the others share its prediction.
    """

    def __init__(self, data: Dataset, options: ScoringOptions, group_values: pd.Series | None):
        self.data, self.options = data, options
        self.features = Features(data, options.encoder, options.progress)
        self.inputs = self.features.transform(data)
        self.groups = find_groups(data, self.inputs, group_values, options.seed)
        self._rows = self.groups.select_representatives(data.labels, options.seed)
        self._classes, self._table_models = np.arange(len(data.classes)), {}
        if self.inputs.table.size:
            self._table_models = models.make_table_models(
                self.inputs.table[self._rows], len(data.classes), options.epochs, options.seed
            )
        embedding_models = ["class means", "nearest neighbors"] if self.inputs.embedding.size else []
        self.model_names = [*self._table_models, *embedding_models]

    @cached_property
    def _fit(self) -> tuple[np.ndarray, float, np.ndarray | None]:
        """The representatives' probabilities, the label noise that they exclude, and the pooling weights."""
        options, rows, class_count = self.options, self._rows, len(self._classes)
        labels, groups = self.data.labels[rows], self.groups.fold_groups[rows]
        has_model = bool(self.model_names) or options.model_inputs is not None
        if len(np.unique(groups)) < 2 or not has_model:  # only the class frequencies are known
            frequencies = np.bincount(labels + 1, minlength=class_count + 1)[1:] / np.sum(labels >= 0)
            return np.tile(frequencies, (len(rows), 1)), 0, np.ones(len(self._table_models))
        if options.model is not None:
            inputs = np.hstack(self.inputs[:2]) if options.model_inputs is None else options.model_inputs
            classes = np.array(self.data.decode_labels(self._classes).tolist())  # as in its class_weight
            classes = self._classes if type_of_target(classes) == "continuous" else classes
            inputs = _safe_indexing(inputs, rows)
            return (
                models.predict_out_of_fold(options.model, inputs, labels, groups, classes, options.seed),
                0,
                None,
            )
        table, embedding = self.inputs.table[rows], self.inputs.embedding[rows]
        probabilities = [
            models.predict_out_of_fold(model, table, labels, groups, self._classes, options.seed)
            for model in self._table_models.values()
        ]
        votes = [models.convert_to_votes(probabilities)] if probabilities else []
        if embedding.size:
            return *models.predict_from_embedding(
                embedding, labels, groups, class_count, votes, options.seed
            ), None
        weights, _ = models.fit_pooling(votes[0], labels, with_noise=False)
        return softmax(votes[0] @ weights, axis=1), 0, weights

    def get_predictions(self, assume_noise: bool) -> TopKPredictions:
        """Return every row's prediction. Without `assume_noise`, label noise counts as part of the task."""
        probabilities, noise, _ = self._fit
        if not assume_noise:
            probabilities = (1 - noise) * probabilities + noise / len(self._classes)
        return TopKPredictions.from_probabilities(self.data.labels, probabilities[self.groups.copy_sets])

    def score_labels(self, assume_noise: bool) -> LabelErrorScores:
        """Apply `score_label_errors`, estimating from one row of each set of copies."""
        predictions = self.get_predictions(assume_noise)
        return score_label_errors(predictions, assume_noise=assume_noise, independent_rows=self._rows)

    def predict_classes(self, new_data: Dataset, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the class index of each row of `new_data`, learned from `rows` and their `labels`."""
        inputs, new_inputs = (
            np.hstack(self.inputs[:2])[rows],
            np.hstack(self.features.transform(new_data)[:2]),
        )
        if inputs.size == 0:
            raise InputError("the data has no usable column or no unflagged label to learn from")
        classifiers, weights = list(self._table_models.values()), self._fit[2]
        if self.inputs.embedding.size:
            classifiers, weights = [LogisticRegression(alpha=0.05, max_iter=300)], np.ones(1)
        probabilities = [
            models.fit_and_predict(model, inputs, labels, new_inputs, self._classes) for model in classifiers
        ]
        return np.argmax(models.convert_to_votes(probabilities) @ weights, axis=1)


class ScoredDataset:
    """The scores of `data`, from models that see no leaking column. Answers do not change them.

    Attributes
    ----------
    validation : CrossValidation
        Of the columns that were used.
    predictions : TopKPredictions
    scores : LabelErrorScores
    excluded_columns : list of str
        The leaking columns.
    leak_warning : str or None
        The note about them.
    notes : list of str
        The encoders, groups and leaks.
    """

    def __init__(self, data: Dataset, options: ScoringOptions):
        require_count("seed", options.seed, minimum=0)
        require_count("epochs", 1 if options.epochs is None else options.epochs)
        limits.check(len(data) * len(data.classes), MAX_PROBABILITY_CELLS, "examples times classes")
        self.data, self.options = data, options
        group_values, keep = read_column_options(data, options)

        def validate_without(names: list[str]) -> CrossValidation:
            return CrossValidation(
                replace(data, table=data.table.drop(columns=names, errors="ignore")), options, group_values
            )

        group_columns = [] if group_values is None or not np.isscalar(options.groups) else [group_values.name]
        validation, suspicious = validate_without(group_columns), []
        if options.model_inputs is None:
            suspicious = leaks.find_suspicious_columns(validation.data, validation.groups.fold_groups, keep)
        self.excluded_columns: list[str] = []
        if suspicious:
            others = validate_without([*group_columns, *suspicious])
            predictions = others.get_predictions(assume_noise=True)
            self.excluded_columns = leaks.select_leaking_columns(
                data, suspicious, predictions, others.score_labels
            )
            if self.excluded_columns == suspicious:
                validation = others
            elif self.excluded_columns:
                validation = validate_without([*group_columns, *self.excluded_columns])
        self.validation = validation

        is_judgement = bool(validation.inputs.embedding.size)
        assume_noise = is_judgement if options.assume_noise is None else options.assume_noise
        self.predictions, self.scores = (
            validation.get_predictions(assume_noise),
            validation.score_labels(assume_noise),
        )
        if not options.assume_noise:  # a default prior is no ground for a rate
            self.scores = self.scores._replace(noise_rate=np.nan)
        self.notes, self.leak_warning = [*validation.features.notes, *validation.groups.notes], None
        if retained := [name for name in suspicious if name not in self.excluded_columns]:
            self.notes.append(
                f"Used, although they alone nearly determine a class: {format_names(retained)}. "
                "If they were derived from the label, exclude them with --ignore."
            )
        if self.excluded_columns:
            self.leak_warning = (
                f"Excluded for predicting the label implausibly well: {format_names(self.excluded_columns)}. "
                "To use such a column, pass it to --keep or keep=."
            )
            self.notes.append(self.leak_warning)


def read_column_options(data: Dataset, options: ScoringOptions) -> tuple[pd.Series | None, set[str]]:
    """Return the values of `options.groups`, and the exact names of the columns in `options.keep`.

    Raises
    ------
    InputError
        If an option names no column of `data`, or `options.assume_noise` is not a bool or None.
    """
    if options.assume_noise not in (True, False, None):
        raise InputError(f"assume_noise must be True, False or None, got {options.assume_noise!r}")
    names = [options.keep] if np.isscalar(options.keep) else options.keep
    return read_groups(data, options.groups), {data.get_column(name).name for name in names}

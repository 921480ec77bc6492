"""`find_suspects`: scores for features and labels in memory, in one call."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.pipeline import Pipeline

from banditlib.audit.features import MAX_EMBEDDING_WIDTH, MIN_EMBEDDING_WIDTH, REDUCED_WIDTH
from banditlib.audit.groups import find_conflicts
from banditlib.audit.loading import Dataset, from_memory
from banditlib.audit.loading.names import format_names, normalize_name
from banditlib.audit.scoring import CANNOT_JUDGE, ScoredDataset, ScoringOptions
from banditlib.data.labels import detach_tensor, encode_labels, to_list
from banditlib.errors import InputError, require_count
from banditlib.label_errors import TopKPredictions, build_suspects_table, score_label_errors


def find_suspects(
    features: Any,
    labels: Any,
    *,
    model: Any = None,
    probabilities: Any = None,
    ids: Sequence[Any] | None = None,
    encoder: str | None = None,
    groups: Any = None,
    keep: Sequence[str] = (),
    assume_noise: bool | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Rank the labels by how likely they are to be errors, and flag those that are worth a review.

    Parameters
    ----------
    features : array, sparse matrix, list of str, DataFrame or None
        One row per example. It may be None if `probabilities` is given.
    labels : array-like of shape (n,), or str
        The observed labels, or the name of a column of `features`. None, NaN and "" are missing labels.
    model : scikit-learn classifier, optional
        Replaces the built-in models, and is fitted in folds to `labels` as they are. A pipeline gets
        `features` unchanged, as does any model if they are a matrix; otherwise it gets them encoded.
    probabilities : array or DataFrame of shape (n, classes), optional
        Out-of-fold probabilities, in place of a model. A DataFrame's columns are matched to the classes by
        name; an array's are the classes in sorted order.
    ids : sequence of length n, optional
        The values of the column `example`. By default the index of `features`, or the positions.
    encoder : str, optional
        For images or text: a name on the Hugging Face hub, a directory, or "none".
    groups : str or array-like of shape (n,), optional
        A column, or values: rows with equal values stay in one fold. By default repeated id columns do that.
    keep : sequence of str, default ()
        Columns to use even if they predict the label implausibly well.
    assume_noise : bool, optional
        True if some labels are known to be errors: more are flagged, and `noise_rate` is estimated. False if
        the labels may be outcomes that the features cannot predict. By default tables are flagged as for
        False, and images, texts, embeddings and bare probabilities as for True, both without a rate.
    seed : int, default 0
        Seeds the folds and the models.

    Returns
    -------
    DataFrame
        Columns `example`, `label`, `suggested`, `score`, `flagged` and `position`, in descending order of
        score. `attrs` contains `can_judge`, `noise_rate`, and `conflicts`: a list of the positions of each
        set of duplicates whose labels differ.

    Raises
    ------
    InputError
        If the arguments do not fit each other, or there are fewer than two classes.

    Warns
    -----
    UserWarning
        If a leaking column is excluded, or the features predict the labels no better than chance.

    Examples
    --------
    >>> import banditlib as bl
    >>> from sklearn.datasets import load_iris
    >>> features, labels = load_iris(return_X_y=True)
    >>> labels[7] = 2
    >>> bl.find_suspects(features, labels)[["example", "label", "suggested"]].iloc[0].tolist()
    [7, 2, 0]
    """
    require_count("seed", seed, minimum=0)
    if model is not None and probabilities is not None:
        raise InputError("pass model or probabilities, not both")
    if isinstance(features, pd.DataFrame | pd.Series) and ids is None:
        ids = features.index
    if isinstance(labels, str):
        if labels not in getattr(features, "columns", []):
            raise InputError(f"the features have no column {labels!r}")
        features, labels = features.drop(columns=labels), features[labels]
    features = features.tocsr() if sparse.issparse(features) else detach_tensor(features)
    if (examples := features if probabilities is None else probabilities) is None:
        raise InputError("pass features or probabilities")
    row_count = examples.shape[0] if hasattr(examples, "shape") else len(examples)
    codes, classes = encode_labels(to_list(labels, "labels"))
    if len(codes) != row_count:
        raise InputError(f"{row_count:,} examples need one label each, not {len(codes):,}")

    conflicts = []
    if probabilities is None:
        model_inputs = _select_model_inputs(features, model)
        encoder = encoder if model_inputs is None else "none"  # then it only serves to find duplicates
        options = ScoringOptions(
            encoder, groups, keep, assume_noise, seed=seed, model=model, model_inputs=model_inputs
        )
        try:
            data = _make_dataset(features)
        except InputError:
            if model_inputs is None:
                raise
            # Only the custom model can read these features, so duplicates among them are not detected.
            data = Dataset(codes, [], np.arange(row_count), "index", pd.DataFrame(index=range(row_count)))
        scored = ScoredDataset(data.with_labels(labels), options)
        predictions, scores = scored.predictions, scored.scores
        conflicts = find_conflicts(scored.validation.groups.conflict_sets, codes)
        if scored.leak_warning:
            warnings.warn(scored.leak_warning, stacklevel=2)
    else:
        if groups is not None or len(keep):
            raise InputError(
                "groups and keep do not apply to probabilities; use them where those are computed"
            )
        codes, classes, probabilities = _match_columns(codes, classes, probabilities)
        predictions = TopKPredictions.from_probabilities(codes, probabilities)
        is_noisy = not _is_table(features) if assume_noise is None else assume_noise
        scores = score_label_errors(predictions, assume_noise=is_noisy)
        scores = scores if assume_noise else scores._replace(noise_rate=np.nan)
    if not scores.can_judge:
        warnings.warn(f"{CANNOT_JUDGE} They are ranked, but none is flagged.", stacklevel=2)
    table = build_suspects_table(predictions, scores, ids, classes)
    table.attrs["conflicts"] = [rows.tolist() for rows in conflicts]
    return table


def _make_dataset(features: Any) -> Dataset:
    if not sparse.issparse(features):
        return from_memory(features)
    if features.shape[1] <= MAX_EMBEDDING_WIDTH:
        return from_memory(features.toarray())
    return from_memory(TruncatedSVD(REDUCED_WIDTH, random_state=0).fit_transform(features))


def _is_table(features: Any) -> bool:
    """Whether `features` is a DataFrame or a matrix that is too narrow for an embedding."""
    shape = list(getattr(features, "shape", ()))
    return len(shape) == 2 and shape[1] < MIN_EMBEDDING_WIDTH


def _select_model_inputs(features: Any, model: Any) -> Any:
    """Return the inputs of a custom model, or None if it needs the features encoded."""
    if model is None:
        return None
    has_scores = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    if isinstance(model, type) or not (has_scores and hasattr(model, "get_params")):
        raise InputError(f"model must be a scikit-learn classifier, like LinearSVC(), not {model!r:.60}")
    is_pipeline = any(isinstance(part, Pipeline) for part in (model, *model.get_params().values()))
    if is_pipeline or sparse.issparse(features) or (isinstance(features, np.ndarray) and features.ndim == 2):
        return features if hasattr(features, "shape") else np.array(features, object)
    return None


def _match_columns(codes: np.ndarray, classes: list, given: Any) -> tuple[np.ndarray, list, np.ndarray]:
    """Return the labels as column indices, the class of each column, and the probabilities as an array.

    There may be columns for classes that no label names.
    """
    probabilities = np.asarray(detach_tensor(given), np.float32)
    if probabilities.ndim != 2 or not (
        (probabilities >= 0).all() and np.allclose(probabilities.sum(axis=1), 1, atol=0.02)
    ):
        raise InputError("probabilities need a row for each example, with no negative value and a sum of 1")
    columns = list(given.columns if isinstance(given, pd.DataFrame) else range(probabilities.shape[1]))
    for convert in (lambda name: name, str, lambda name: normalize_name(str(name))):
        indices = {convert(name): index for index, name in enumerate(columns)}
        matches = [indices.get(convert(name)) for name in classes]
        if None not in matches and len(set(matches)) == len(classes) and len(indices) == len(columns):
            names = dict(enumerate(columns)) | dict(zip(matches, classes, strict=True))
            return np.array([*matches, -1])[codes], list(names.values()), probabilities
    if columns != list(range(len(columns))):
        raise InputError(
            f"the columns of probabilities ({format_names(columns)}) do not name the classes "
            f"({format_names(classes)}); rename them, or pass an array with the classes in sorted order"
        )
    if len(classes) != len(columns):
        raise InputError(f"probabilities have {len(columns)} columns for the classes {format_names(classes)}")
    return codes, classes, probabilities

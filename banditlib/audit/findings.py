"""What is known about the labels, from the scores and the answers so far."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from scipy.special import expit

from banditlib.audit import page
from banditlib.audit.groups import find_conflicts
from banditlib.audit.score_updates import update_log_odds
from banditlib.audit.scoring import CANNOT_JUDGE, ScoredDataset
from banditlib.audit.spot_checks import SpotChecks
from banditlib.errors import require_count
from banditlib.label_errors import FLAG_THRESHOLD

MIN_SUSPECT_COUNT = 24
DENSE_SPOT_CHECK_COUNT = 100  # up to here they are nearly half of the questions, and then one in ten


class Findings:
    """The result of `Audit.run`. Arrays of shape (n,) are in the data's order; rows are given by position.

    Attributes
    ----------
    can_judge : bool
        False if the features predict the labels no better than chance. Then nothing is flagged.
    score, flagged, suggested : ndarray, shape (n,)
        The priority for review from 0 to 1, whether it exceeds 0.5, and the index of the most probable other
        class. A checked row has the score 0, and an unlabelled one NaN.
    labels, checked : ndarray, shape (n,)
        The class indices with the answers applied, and which rows have an answer.
    ranking, suspects : ndarray of int
        All unchecked rows in descending order of score, and the flagged ones, but at least 24.
    conflicts : list of ndarray
        Each set of duplicates whose `labels` differ.
    used_columns, excluded_columns : list of str
        The columns that the models saw, and those that they did not because they leak the label.
    noise_rate : float
        The estimated fraction of labels that are still errors. It is NaN until about 10 spot checks are
        answered, unless `assume_noise=True`.
    noise_interval : tuple of float
        A 95% interval for that fraction. Without spot checks it runs from 0 to the unchecked fraction.
    spot_check, chance : ndarray, shape (n,)
        Which questions are spot checks, and their inclusion probabilities.
    errors_found : int
        The number of labels that answers have changed.
    """

    def __init__(
        self,
        scored: ScoredDataset,
        spot_checks: SpotChecks,
        answers: Mapping[int, int],
        skipped: Collection[int],
    ):
        self.data, self.excluded_columns = scored.data, scored.excluded_columns
        validation, predictions, observed = scored.validation, scored.predictions, scored.data.labels
        self.vectors = (
            validation.inputs.embedding if validation.inputs.embedding.size else validation.inputs.table
        )
        self.method = (
            f"Each label was scored out of fold by {', '.join(validation.model_names) or 'no model'} "
            f"(seed {scored.options.seed})."
        )
        self.can_judge, self.used_columns = scored.scores.can_judge, list(validation.data.table)
        self.labels = observed.copy()
        self.labels[list(answers)] = list(answers.values())
        self.checked, is_skipped = (
            np.isin(np.arange(len(observed)), list(rows)) for rows in (answers, skipped)
        )
        is_error = (self.labels != observed) & (observed >= 0)
        self.errors_found = int(is_error.sum())
        predicted = np.where(observed < 0, predictions.top_classes[:, 0], predictions.competing_classes)
        self.suggested = np.where(self.checked, self.labels, predicted)
        self.conflicts = find_conflicts(validation.groups.conflict_sets, self.labels)
        self.notes = list(scored.notes)
        if self.conflicts:
            self.notes.append(f"Sets of duplicates with conflicting labels: {len(self.conflicts):,}.")

        posterior = scored.scores.log_odds
        if len(answered := np.flatnonzero(self.checked & (observed >= 0))):
            posterior = update_log_odds(predictions, posterior, self.vectors, answered, is_error[answered])
        self._error_probabilities = np.where(self.checked, 0, expit(posterior))
        log_odds = posterior if self.can_judge else scored.scores.log_odds
        self.score = np.where(self.checked, 0, expit(log_odds))
        self.flagged = self.score > FLAG_THRESHOLD
        unchecked = np.flatnonzero((observed >= 0) & ~self.checked)
        self.ranking = unchecked[np.argsort(-log_odds[unchecked], kind="stable")]
        self.suspects = self.ranking[: max(self.flagged.sum(), MIN_SUSPECT_COUNT)]

        self._label_count = int(np.sum(self.labels >= 0))
        bounds = spot_checks.estimate_remaining_errors(
            np.nan_to_num(posterior), self.checked, is_error, is_skipped
        )
        self._has_interval = bounds is not None
        low, high = (count / self._label_count for count in bounds or (0, len(unchecked)))
        self.noise_interval = low, high
        estimate = self._error_probabilities[unchecked].sum() / self._label_count
        if not self._has_interval:  # NaN unless the user has said that there are errors
            estimate = estimate if len(answered) and scored.options.assume_noise else scored.scores.noise_rate
        self.noise_rate = float(np.clip(estimate, low, high))
        self._schedule_questions(spot_checks, self.checked | is_skipped)

    def _schedule_questions(self, spot_checks: SpotChecks, is_done: np.ndarray) -> None:
        """Suspect number t is asked at time t, and the spot checks in between."""
        times = np.full(len(is_done), np.inf)
        ranking = self.ranking[~is_done[self.ranking]]
        times[ranking] = np.arange(len(ranking))
        queue_indices = np.flatnonzero(~is_done[spot_checks.queue])
        rows = spot_checks.queue[queue_indices]
        due_times = np.cumsum(np.where(queue_indices < DENSE_SPOT_CHECK_COUNT, 1.05, 9)) + 0.5
        self.spot_check = np.zeros(len(is_done), bool)
        self.spot_check[rows] = due_times < times[rows]
        times[rows] = np.minimum(due_times, times[rows])
        self._questions = rows[np.argsort(times[rows], kind="stable")]
        end_time = np.sum(~is_done[self.suspects])
        self._default_question_count = int(np.sum(times < end_time))
        prefix_lengths = np.maximum(queue_indices, queue_indices[due_times < end_time].max(initial=0)) + 1
        probabilities = spot_checks.compute_inclusion_probabilities(rows, prefix_lengths)
        self.chance = np.full(len(is_done), np.nan)
        self.chance[rows] = np.where(self.spot_check[rows], probabilities, np.nan)

    def ask(self, k: int | None = None) -> np.ndarray:
        """Return the next `k` positions to check; by default all suspects, with their spot checks."""
        count = self._default_question_count if k is None else require_count("k", k, minimum=0)
        return self._questions[:count].copy()

    def expected_errors(self, k: int = 100) -> float:
        """Return how many errors the next `k` checks should find. Before answers it is only a guess."""
        return float(self._error_probabilities[self.ask(k)].sum())

    @property
    def headline(self) -> str:
        """The result in one sentence."""
        if not self.can_judge:
            return CANNOT_JUDGE
        return f"{self.flagged.sum():,} of {self._label_count:,} labels are flagged for review."

    @property
    def details(self) -> str:
        """What is known about the rate of errors."""
        text = "" if self.can_judge else "They are ranked, but none is flagged. "
        if self._has_interval:
            low, high = self.noise_interval
            return (
                f"{text}By the spot checks, about {self.noise_rate:.1%} of all labels are still wrong "
                f"({low:.1%} to {high:.1%}, with 95% confidence)."
            )
        if np.isnan(self.noise_rate):
            text += "The rate of errors is unknown: a model also disagrees with correct labels."
        else:
            text += f"Assuming that there is label noise, its rate is roughly {100 * self.noise_rate:.2g}%."
        return f"{text} Answer the spot checks, in order, to measure it."

    @property
    def summary(self) -> str:
        """`headline` and `details`."""
        return f"{self.headline} {self.details}"

    @property
    def advice(self) -> str:
        """What the checks have found, and what more of them would find."""
        if not (check_count := int(self.checked.sum())):
            return ""
        text = f"Checked: {check_count:,}. Labels corrected: {self.errors_found:,}."
        if self._has_interval and (next_count := len(self.ask(100))):
            random_yield = check_count * (self.noise_rate + self.errors_found / self._label_count)
            text += (
                f" As many random checks would have found about {random_yield:,.0f}."
                f" Errors to expect in the next {next_count} checks: {self.expected_errors(next_count):.0f}."
            )
        return text

    def pairs(self) -> pd.DataFrame:
        """Return the number of flagged examples for each pair of `label` and `suggested`, largest first."""
        pairs = pd.DataFrame({"label": self.labels, "suggested": self.suggested})[self.flagged]
        counts = pairs.groupby(["label", "suggested"]).size().reset_index(name="examples")
        return counts.sort_values("examples", ascending=False, kind="stable")

    def confusion(self) -> page.Html:
        """Return `pairs()` as HTML."""
        return page.render_confusion(self)

    def gallery(self, most: int = MIN_SUSPECT_COUNT) -> page.Html:
        """Return the first `most` suspects as HTML."""
        return page.render_cards(self, self.suspects[:most].tolist(), {})

    def __repr__(self) -> str:
        return f"Findings({self.summary})"

"""cleanlab on the cpu profile's network, stored for notebook 06: python benchmarks/label_errors.py

Needs the `benchmark` extra. The folds' epochs are tuned first, by F1 on a seed that is not reported.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from common import STORE, report
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold

import banditlib as bl
from banditlib.experiments.execution import load_noisy_task
from banditlib.experiments.grid import run_grid
from banditlib.experiments.profiles import HEADLINE_NOISE, TUNING_SEED, get_profile
from banditlib.experiments.runs import TRAINING_VERSION
from banditlib.experiments.tasks import build_network
from banditlib.training import Trainer, predict

PROFILE = get_profile("cpu")


@dataclass(frozen=True)
class Cleanlab:
    """Five-fold cross-validation, then cleanlab's default filter and label quality score."""

    noise: float | str
    seed: int
    epochs: int
    kind: str = "cleanlab"
    version = TRAINING_VERSION

    @property
    def base(self):
        run = PROFILE.run("uniform", self.noise, self.seed)
        return replace(run, recipe=replace(run.recipe, epochs=self.epochs))

    @property
    def name(self):
        return f"cleanlab-noise={self.noise}-seed={self.seed}"

    @property
    def settings(self):
        return self.base.settings | {"method": "cleanlab"}

    def fingerprint(self):
        return self.base.fingerprint()

    def run(self, context):
        (task, labels), recipe = load_noisy_task(self.base), self.base.recipe
        probabilities, crops = np.empty((len(labels), 10)), task.augment
        for train_rows, test_rows in StratifiedKFold(5, shuffle=True, random_state=self.seed).split(
            labels, labels
        ):
            model, sampler = (
                build_network("convnet", self.seed),
                bl.UniformSampler(len(train_rows), epochs=self.epochs),
            )
            Trainer(
                model, task.inputs[train_rows], labels[train_rows], sampler, recipe, crops, self.seed
            ).fit()
            images = crops(
                task.inputs, torch.tensor(test_rows), torch.full((len(test_rows),), crops.identity_view)
            )
            probabilities[test_rows] = predict(model, images).softmax(1).numpy()
        return {
            "flagged": find_label_issues(labels, probabilities, n_jobs=1),
            "suspicion": -np.log(get_label_quality_scores(labels, probabilities) + 1e-30).astype(np.float16),
            "mislabeled": labels != task.labels,
        }


def load_or_run(jobs):
    run_grid(jobs, STORE)
    return [record.arrays for record in STORE.find(jobs)]


if __name__ == "__main__":
    trials = [Cleanlab(HEADLINE_NOISE, TUNING_SEED, epochs, "cleanlab_tuning") for epochs in (3, 5, 10, 24)]
    rows = [
        {
            "epochs": job.epochs,
            "F1": f1_score(a["mislabeled"], a["flagged"]),
            "AUROC": roc_auc_score(a["mislabeled"], a["suspicion"]),
        }
        for job, a in zip(trials, load_or_run(trials), strict=True)
    ]
    report("cleanlab_tuning", rows)
    epochs = max(rows, key=lambda row: row["F1"])["epochs"]
    load_or_run(
        [
            Cleanlab(noise, seed, epochs)
            for seed in PROFILE.seeds
            for noise in (HEADLINE_NOISE, "worse_label", 0.0)
        ]
    )

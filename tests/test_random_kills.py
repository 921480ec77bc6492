"""kill -9 at random times of a real training run. This file does the killing as a script,
which imports torch once and then forks, since a fork of pytest could inherit another test's threads."""

import os
import random
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np

from banditlib.experiments import profiles
from banditlib.experiments.grid import run_grid
from banditlib.experiments.store import Store

KILL_COUNT = 20


def test_killed_and_resumed_runs_match_an_uninterrupted_run(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=600)
    (expected,) = Store(tmp_path / "uninterrupted").records()
    records = []
    for directory in tmp_path.glob("killed-*"):
        records += Store(directory).records()
        assert len(list(directory.glob("*/*.npz"))) == 1
    assert any(record.provenance["resumed"] for record in records)
    for record in records:
        assert (record.settings, record.fingerprint) == (expected.settings, expected.fingerprint)
        np.testing.assert_equal(record.arrays, expected.arrays)


def run_in_child(job, directory, kill_after=None):
    """Run the grid in a child process. True if it was killed before it ended."""
    if not (child := os.fork()):
        try:
            os._exit(len(run_grid([job], Store(directory), progress=False).failed))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def main(root):
    from banditlib.experiments import execution

    execution.CHECKPOINT_SECONDS = 0  # after every epoch, so that many kills land in a write
    job = profiles.PROFILES["quick"].run("fpl", 0.4)
    job = replace(job, recipe=replace(job.recipe, epochs=12))
    run_grid([job], Store(root / "uninterrupted"), progress=False)
    start = time.monotonic()
    run_in_child(job, root / "timed")
    seconds, rng = time.monotonic() - start, random.Random(0)
    kill_count = finished_count = 0
    while kill_count < KILL_COUNT:
        if run_in_child(job, root / f"killed-{finished_count}", kill_after=rng.uniform(0, seconds / 2)):
            kill_count += 1
        else:
            finished_count += 1
    run_in_child(job, root / f"killed-{finished_count}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

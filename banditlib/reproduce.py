"""`banditlib reproduce`: select runs, estimate their time, train them, and execute the notebooks."""

import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from joblib import Parallel, delayed

from banditlib.errors import InputError
from banditlib.experiments import catalogue, profiles
from banditlib.experiments.job import Job
from banditlib.experiments.store import NoRunsError, Store, compute_job_key
from banditlib.files import CHECKOUT
lazy from banditlib import notebooks  # training does not need Jupyter
lazy from banditlib.experiments import estimates, grid  # executing notebooks does not need torch

EXIT_FAILED, EXIT_TIME_LIMIT = 1, 3  # 2 is for invalid input

Experiments = Mapping[str, list[Job]]


def reproduce(options: Namespace) -> int:
    """Run the command with the options that `banditlib.cli` has parsed, and return the exit code."""
    output_directory = (options.out or CHECKOUT or Path()).resolve()
    results_directory = output_directory / "results"
    names = [*profiles.PROFILES] if options.profile is None else [profiles.get_profile(options.profile).name]
    if output_directory.is_file():
        raise InputError(f"--out must be a directory, but {output_directory} is a file")
    filters = {
        key: texts for key in ("experiment", "method", "noise", "seed") if (texts := vars(options)[key])
    }
    if options.no_train and (filters or options.no_draw):
        raise InputError(f"--{next(iter(filters), 'no-draw')} applies to training, which --no-train skips")
    if not options.no_draw and not all(map(find_spec, ("papermill", "ipykernel", "seaborn"))):
        raise InputError("drawing needs papermill, ipykernel and seaborn; install them, or add --no-draw")

    exit_code = 0
    if not options.no_train:
        profile = options.profile or "quick"
        experiments = _filter_experiments(catalogue.list_experiments(profile), filters)
        exit_code = _train_experiments(experiments, Store(results_directory / profile), options)
    if options.no_draw or exit_code == EXIT_TIME_LIMIT:
        return exit_code
    stored_names = [name for name in names if any((results_directory / name).glob("*/*.npz"))]
    if not stored_names and not exit_code:
        raise InputError(f"{results_directory} contains no runs of {' or '.join(names)}; omit --no-train")
    return exit_code if _execute_notebooks(stored_names, output_directory, options.jobs) else EXIT_FAILED


def _filter_experiments(experiments: Experiments, filters: Mapping[str, list[str]]) -> Experiments:
    """The jobs that match one value of each filter. A value that matches no job is an error."""
    rows = [(job, job.settings | {"experiment": name}) for name, jobs in experiments.items() for job in jobs]
    for key, texts in filters.items():
        values = dict.fromkeys(settings[key] for _, settings in rows if key in settings)
        for text in texts:
            if not any(_matches_value(text, value) for value in values):
                choices = ", ".join(map(str, values)) or "none"
                raise InputError(f"--{key} {text} matches none of the selected runs, which have: {choices}")
        rows = [row for row in rows if any(_matches_value(text, row[1].get(key)) for text in texts)]
    return {name: [job for job, settings in rows if settings["experiment"] == name] for name in experiments}


def _matches_value(text: str, value: Any) -> bool:
    try:
        return text == value or float(text) == value
    except ValueError:
        return False


def _train_experiments(experiments: Experiments, store: Store, options: Namespace) -> int:
    start, fresh = time.monotonic(), options.fresh or options.profile is None
    jobs = [job for group in experiments.values() for job in group]
    missing = grid.missing_jobs(jobs, store, fresh, is_remote=bool(options.scheduler))
    job_count = len(set(map(compute_job_key, jobs)))
    retraining = "" if fresh else estimates.format_retraining(jobs, missing, store)
    print(
        f"Profile {store.directory.name}: {len(missing)} of {job_count} runs to train.{retraining}",
        flush=True,
    )
    if missing:
        _print_plan(experiments, missing, store, options)
    time_limit = options.time_limit and options.time_limit - (time.monotonic() - start)
    outcome = grid.run_grid(
        jobs, store, workers=options.jobs, fresh=fresh, scheduler=options.scheduler, time_limit=time_limit
    )
    if missing:
        duration = estimates.format_duration(time.monotonic() - start)
        print(f"Trained {estimates.format_run_count(len(outcome.trained))} in {duration}.", flush=True)
    if outcome.failed:
        names = ", ".join(job.name for job, _ in outcome.failed)
        print(f"banditlib: {len(outcome.failed)} failed: {names}", file=sys.stderr)
    if outcome.unfinished:
        print(f"Stopped at the time limit with {len(outcome.unfinished)} left. The same command resumes.")
        return EXIT_TIME_LIMIT
    return EXIT_FAILED if outcome.failed else 0


def _print_plan(experiments: Experiments, missing: list[Job], store: Store, options: Namespace) -> None:
    """List the missing runs by experiment and, unless they go to a cluster, estimate their time."""
    durations = {} if options.scheduler else estimates.estimate_durations(missing, store)
    unlisted_keys = set(map(compute_job_key, missing))
    for name, jobs in experiments.items():
        if keys := unlisted_keys.intersection(map(compute_job_key, jobs)):
            unlisted_keys -= keys
            seconds = sum(durations.get(key, 0) for key in keys) / len(keys)  # NaN without an estimate
            suffix = f", about {estimates.format_duration(seconds)} each" if seconds > 0 else ""
            print(f"  {name:<24}{estimates.format_run_count(len(keys)):>9}{suffix}", flush=True)
    if durations:
        print(estimates.format_estimate(missing, durations, options.jobs), flush=True)


def _execute_notebooks(profile_names: list[str], output_directory: Path, worker_count: int | None) -> bool:
    """Execute the profiles' published notebooks from one queue. False if one of them fails."""
    published_code, is_checkout = notebooks.load_published_parameters(), output_directory == CHECKOUT
    tasks = [
        (source, profile)
        for profile in profile_names
        for source in sorted(notebooks.DIRECTORY.glob(f"0[{profiles.PROFILES[profile].notebooks}]_*.ipynb"))
        if source.name in published_code  # not a reader's copy
    ]
    tasks.sort(key=lambda task: -task[0].stat().st_size)  # longest first, which balances the workers
    results = Parallel(n_jobs=worker_count or -1, batch_size=1, return_as="generator")(
        delayed(_execute_notebook)(
            source, published_code[source.name], profile, output_directory, is_checkout
        )
        for source, profile in tasks
    )
    has_failed = False
    for (source, profile), result in zip(tasks, results, strict=True):
        if isinstance(result, str):
            print(f"Executed {source.name} for {profile}{result}", flush=True)
        else:
            subject = f"{source.name} failed for {profile}" if isinstance(result, InputError) else profile
            print(f"banditlib: {subject}: {result}", file=sys.stderr)
            has_failed = True
    if profile_names and not has_failed:
        print(f"Figures and tables are in {output_directory / 'figures'}, by profile.", flush=True)
    return not has_failed


def _execute_notebook(
    source: Path, published_code: str, profile: str, output_directory: Path, is_checkout: bool
) -> str | Exception:
    """Execute a notebook with its published parameters. Returns a suffix for the log line, or the error.

    A checkout's notebook is updated in place for its default profile, unless its parameters were edited.
    """
    figures = output_directory / "figures" / profile
    figures.mkdir(parents=True, exist_ok=True)
    defaults = notebooks.parse_parameters(published_code)
    is_edited = notebooks.read_parameter_code(source) != published_code
    is_in_place = is_checkout and not is_edited and defaults.get("profile", profile) == profile
    output = source if is_in_place else figures / source.name
    overrides = {} if is_in_place else {"profile": profile, "results": output_directory / "results"}
    changes = {name: value for name, value in overrides.items() if name in defaults}
    try:
        with TemporaryDirectory() as directory:  # notebook 08 must not read a reader's saved answers
            notebooks.execute(
                source, changes, output, directory, figures, published_code if is_edited else None
            )
    except NoRunsError:
        return ": none of its runs is stored yet"
    except (notebooks.NotebookError, InputError) as error:
        return error
    return " with the published parameters; your edited notebook is unchanged" if is_edited else ""

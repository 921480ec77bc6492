"""Every experiment of a profile, in execution order."""

from collections.abc import Sequence

from banditlib.experiments import correction
from banditlib.experiments.job import Job
from banditlib.experiments.profiles import get_profile


def list_experiments(name: str) -> dict[str, list[Job]]:
    profile = get_profile(name)
    groups: dict[str, Sequence[Job]] = {"tuning": profile.tuning(), "main": profile.grid()}
    groups |= {experiment: getattr(profile, experiment)() for experiment in profile.extra_experiments}
    if name in correction.DATASETS:
        groups |= correction.list_experiments(name)
    return {group: list(jobs) for group, jobs in groups.items() if jobs}

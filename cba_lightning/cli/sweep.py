"""A sweep: plan every job, launch those that are missing, and report on each.

Hydra's basic sweeper would stop at the first bad value, submit finished jobs to the cluster again,
and show one failure of many. So this takes its place. Hydra's launchers are used as they are.
"""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from cba_lightning.cli.imports import importing_much
from cba_lightning.cli.job import Outcome
from cba_lightning.cli.launcher import launch
from cba_lightning.cli.time_left import time_left
from cba_lightning.common.errors import IdleError, NotDownloadedError, UserError
from cba_lightning.common.progress import progress_bar
from cba_lightning.config.compose import Composer, overrides_in
from cba_lightning.config.explain import explained
from cba_lightning.config.grid import as_overrides, check_count, expand, parse_axes
from cba_lightning.config.like import without_like
from cba_lightning.config.quoting import quote_values
from cba_lightning.config.run_overrides import key_of
from cba_lightning.runs.result import load_result
from cba_lightning.runs.run_folder import RunFolder

if TYPE_CHECKING:
    from cba_lightning.datasets.images import Dataset
    from cba_lightning.training.plan import Plan

log = logging.getLogger(__name__)

_GRID_OF_ITS_OWN = (
    "To sweep a setting that only one method has, give that method a grid of its own in an "
    "experiment file. See docs/sweeps.md."
)


@dataclass
class Job:
    """One run of a sweep.

    Attributes:
        overrides: The words that the sweep has for it.
        idle: The settings that were given for the sweep and have no effect on this job, and why.
        allows_idle: Whether some of those cannot be dropped, as the experiment's file has them.
        plan: None if the job was refused, or if its data is not yet on this machine.
    """

    overrides: list[str]
    idle: dict[str, str] = field(default_factory=dict)
    allows_idle: bool = False
    plan: "Plan | None" = None
    outcome: Outcome | None = None

    @property
    def command(self) -> list[str]:
        """Its overrides without the idle ones, which its result must not show."""
        words = [one for one in self.overrides if key_of(one) not in self.idle]
        return [*words, "allow_idle=true"] if self.allows_idle else words

    @property
    def failure(self) -> str | None:
        return self.outcome.failure if self.outcome else None

    @property
    def earlier_failure(self) -> str | None:
        """Why the run's last attempt failed, if this sweep has not tried it again."""
        return self.plan.folder.failure if self.plan and not self.outcome else None

    @property
    def state(self) -> str:
        if self.failure:
            return "failed"
        if self.outcome:
            return "shortened" if self.outcome.acc is None else "done"
        if self.plan and self.plan.folder.finished and not self.plan.settings.rerun:
            return "done"
        if self.earlier_failure:
            return "failed"
        return "resume" if self.plan and self.plan.folder.checkpoint.exists() else "to do"


class Sweep:
    """The jobs that overrides such as `seed=0,1` or `experiment=table7` stand for."""

    def __init__(self, overrides: list[str], composer: Composer) -> None:
        self._overrides, self._composer = quote_values(overrides), composer
        # With `like`, a key may exist only once the run's settings are there, so Hydra must wait.
        has_like = "like" in map(key_of, overrides)
        self._deferred = [one for one in self._overrides if has_like and _is_for_the_jobs(one)]
        for_hydra = [one for one in self._overrides if one not in self._deferred]
        self._shared, self._loader = composer.for_sweep(for_hydra)
        self._keys_of_grids: set[str] = set()
        self._datasets: dict[str, Dataset | UserError] = {}

    @property
    def is_grid(self) -> bool:
        return bool(self._shared.hydra.sweeper._target_.endswith(".BasicSweeper"))

    def show(self) -> None:
        """List the jobs and their states. This downloads and trains nothing."""
        jobs = self.plan(download=False)
        plans = [job.plan for job in jobs if job.plan]
        missing = [job.plan for job in jobs if job.state != "done" and not job.failure]
        _report(jobs, [f"{job.state:<7}" for job in jobs], time_left(missing, plans))

    def prepare(self, manifest: Path | None = None) -> None:
        """Download and cache the jobs' data, and write what was understood of it to `manifest`."""
        jobs = self.plan(download=True)
        plans = {repr(job.plan.settings.data): job.plan for job in jobs if job.plan}
        for plan in plans.values():
            train, test = len(plan.dataset.train), len(plan.dataset.test)
            print(f"{plan.settings.data.name} is cached: {train:,} + {test:,} images")
            for note in plan.dataset.notes:
                log.info("%s", note)
        if failures := dict.fromkeys(job.failure for job in jobs if job.failure):
            raise UserError("\n".join(failures))
        if manifest is None:
            return
        if len(plans) > 1:
            raise UserError("--manifest describes one dataset, and this sweep has several.")
        from cba_lightning.datasets.manifest_table import write_manifest

        rows = write_manifest(plan.settings.data, manifest)
        print(f"{manifest} lists {rows:,} images. Give it as data.labels to read it back.")

    def launch(self) -> None:
        """Train the jobs that are not finished, and list how each job ended."""
        jobs = self.plan(download=True)
        missing = {}  # By folder, since two jobs can be one run, such as sgd at two buffer sizes.
        for job in jobs:
            if job.plan and job.state == "done":
                job.plan.folder.mark_requested(job.plan.settings.tuned)
            elif job.plan:
                spelled_out = self._composer.spelled_out(job.command)
                missing[job.plan.folder] = without_like(spelled_out)
                if job.plan.settings.like:  # The launcher's logs go where the runs go.
                    self._shared.out = job.plan.settings.out
        log.info("%d jobs, of which %d are to be trained", len(jobs), len(missing))
        outcomes, started = {}, datetime.now(UTC)
        if missing:
            with self._composer.session():
                outcomes = launch(missing, self._shared, self._loader, self._composer.config_dir)
        for folder in missing.keys() - outcomes.keys():
            if not folder.finished_since(started):
                outcomes[folder] = Outcome(failure="It did not finish.")
        labels = []
        for job in jobs:
            if job.plan:
                job.outcome = outcomes.get(job.plan.folder) or _stored_outcome(job.plan.folder)
            acc = job.outcome and job.outcome.acc
            labels.append(f"{job.state:<10}" if acc is None else f"ACC {acc:6.2f}")
        _report(jobs, labels)

    def expand(self) -> list[list[str]]:
        """Each job's overrides: the grids of the experiments, narrowed by the values given."""
        parser, hydra = OverridesParser.create(self._loader), self._shared.hydra
        with explained(self._overrides, self._composer.config_dir):
            params = as_overrides(hydra.sweeper.get("params") or {}, sweeps=True)
            given = parse_axes(parser, [*params, *overrides_in(hydra), *self._deferred])
            typed_grids = [f"grids={value}" for value in given.pop("grids", [])]
            if len(typed_grids) > 1:
                raise UserError("grids cannot be swept. Give all the grids in one list.")
            jobs = []
            for experiment in given.pop("experiment", ["null"]):
                chosen = [] if experiment == "null" else [f"experiment={experiment}"]
                config = self._composer.compose([*hydra.overrides.hydra, *chosen, *typed_grids])
                grids: Any = OmegaConf.to_container(config.grids)
                axes = [parse_axes(parser, as_overrides(grid)) for grid in grids]
                self._keys_of_grids |= {key_of(key) for grid in axes for key in grid}
                jobs += [[*chosen, *job] for job in expand(axes, given)]
                check_count(len(jobs))
        if not jobs:
            raise UserError("No job of this experiment has all the values given. Give fewer.")
        return jobs

    def plan(self, download: bool) -> list[Job]:
        """Find each job's folder, or the reason for which the job is refused."""
        jobs = [Job(overrides) for overrides in self.expand()]
        for job in progress_bar("Planning", jobs, unit="job", disable=len(jobs) < 100):
            try:
                job.plan = self._plan_without_idle(job, download)
            except NotDownloadedError:
                pass  # Then the job has never run here.
            except UserError as error:
                job.outcome = Outcome(failure=str(error))
        self._refuse_idle(jobs)
        return jobs

    def _plan_without_idle(self, job: Job, download: bool) -> "Plan":
        try:
            return self._plan_job([*job.command, "grids=[]"], download)
        except IdleError as error:
            job.allows_idle = error.reasons.keys() <= job.idle.keys()
            job.idle |= error.reasons
        return self._plan_without_idle(job, download)

    def _refuse_idle(self, jobs: list[Job]) -> None:
        """Fail the jobs that were given a setting which takes effect in none of them."""
        typed = set(map(key_of, self._overrides))
        is_narrowed = typed & self._keys_of_grids  # The jobs left out may use a file's setting.
        idle = {key for job in jobs for key in job.idle if key in typed or not is_narrowed}
        unused = set()
        for key in idle:
            having = [job for job in jobs if key in map(key_of, job.overrides)] or jobs
            if all(key in job.idle for job in having):
                unused.add(key)
        for job in jobs:
            if reasons := {key: job.idle[key] for key in job.idle if key in unused}:
                job.plan, job.outcome = None, Outcome(failure=str(IdleError(reasons)))

    def _plan_job(self, overrides: list[str], download: bool) -> "Plan":
        with importing_much():
            settings = self._composer.settings([*self._shared.hydra.overrides.hydra, *overrides])
            from cba_lightning.datasets.catalog import open_dataset
            from cba_lightning.training.plan import plan_run
        if (key := repr(settings.data)) not in self._datasets:
            try:
                self._datasets[key] = open_dataset(settings.data, download)
            except UserError as error:
                self._datasets[key] = error
        if isinstance(dataset := self._datasets[key], UserError):
            raise dataset
        return plan_run(settings, dataset)


def _is_for_the_jobs(override: str) -> bool:
    return not re.match(r"experiment$|hydra\b", key_of(override))


def _report(jobs: list[Job], labels: list[str], remarks: Iterable[str] = ()) -> None:
    for job, label in zip(jobs, labels, strict=True):
        print(label, " ".join(job.overrides))
        if job.state == "failed":
            print("    " + str(job.failure or job.earlier_failure).replace("\n", "\n    "))
    lacks_an_argument = (re.match(r"method\.\w+ is not an argument", j.failure or "") for j in jobs)
    if any(lacks_an_argument) and any(job.plan for job in jobs):
        print(_GRID_OF_ITS_OWN)
    states = Counter(job.state for job in jobs)
    print(f"{len(jobs)} jobs: " + ", ".join(f"{n} {state}" for state, n in states.items()))
    for remark in remarks:
        print(remark)
    if any(job.failure for job in jobs):
        sys.exit(1)


def _stored_outcome(folder: RunFolder) -> Outcome:
    try:
        return Outcome(load_result(folder.path).acc)
    except UserError as error:
        return Outcome(failure=str(error))

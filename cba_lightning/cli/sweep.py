"""A sweep: plan every job, hand the missing ones to a Hydra launcher, and report on each.

Hydra's basic sweeper would stop at the first bad value, submit finished jobs to the cluster again,
and show one failure of many. Its launchers are used as they are.
"""

import logging
import sys
from collections import Counter
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from cba_lightning.cli.grid import as_overrides, expand, parse_axes
from cba_lightning.cli.imports import import_heavy
from cba_lightning.cli.workers import SHORTENED, count_workers, run_job, stopping_workers
from cba_lightning.config.checks import check, check_quickly
from cba_lightning.config.composition import explained
from cba_lightning.errors import NotDownloadedError, UserError
from cba_lightning.runs.result import load_result
from cba_lightning.runs.run_folder import RunFolder

if TYPE_CHECKING:
    from cba_lightning.datasets.images import Dataset
    from cba_lightning.training.plan import Plan

log = logging.getLogger(__name__)


@dataclass
class Job:
    overrides: list[str]
    plan: "Plan | None" = None
    failure: str | None = None
    shortened: bool = False

    @property
    def state(self) -> str:
        if self.failure:
            return "failed"
        if self.shortened:
            return SHORTENED
        if self.plan and self.plan.folder.finished and not self.plan.config.rerun:
            return "done"
        return "resume" if self.plan and self.plan.folder.checkpoint.exists() else "to do"


class Sweep:
    """Lives inside the `hydra_session` of its `config_dir`."""

    def __init__(self, overrides: list[str], config_dir: Path | None) -> None:
        self._config_dir = config_dir
        self._loader = GlobalHydra.instance().config_loader()
        self._parser = OverridesParser.create(self._loader)
        self._datasets: dict[tuple[Any, ...], Dataset | UserError] = {}
        self._overrides = overrides
        with explained(overrides, config_dir):
            self._master = self._loader.load_configuration(
                "config", self._overrides, RunMode.MULTIRUN
            )

    @property
    def is_grid(self) -> bool:
        return bool(self._master.hydra.sweeper._target_.endswith(".BasicSweeper"))

    def show(self) -> None:
        jobs = self._plan_jobs(download=False)
        self._report(jobs, [f"{job.state:<7}" for job in jobs])

    def prepare(self) -> None:
        jobs = self._plan_jobs(download=True)
        for key, dataset in self._datasets.items():
            if not isinstance(dataset, UserError):
                print(f"{key[0]} is cached: {len(dataset.train):,} + {len(dataset.test):,} images")
        if failures := dict.fromkeys(job.failure for job in jobs if job.failure):
            raise UserError("\n".join(failures))

    def launch(self) -> None:
        jobs = self._plan_jobs(download=True)
        # Two jobs can be one run, such as sgd at two buffer sizes.
        by_folder = {
            job.plan.folder: job for job in jobs if job.plan and job.state in ("to do", "resume")
        }
        log.info("%d jobs, of which %d are to be trained", len(jobs), len(by_folder))
        failures = {}
        if by_folder:
            with stopping_workers(list(by_folder)):
                outcomes = self._launch([job.overrides for job in by_folder.values()])
            failures = dict(zip(by_folder, outcomes, strict=True))
        labels = [self._conclude(job, failures) for job in jobs]
        self._report(jobs, labels, finished=True)

    def _conclude(self, job: Job, failures: dict[RunFolder, str | None]) -> str:
        """Note the job's failure, or else give its ACC."""
        if job.plan:
            folder = job.plan.folder
            if failures.get(folder) == SHORTENED:
                job.shortened = True
                return f"{SHORTENED:<10}"
            job.failure = failures.get(folder) or (
                None if folder.finished else "It did not finish."
            )
        if job.plan and not job.failure:
            try:
                result = load_result(folder.path)
            except UserError as error:
                job.failure = str(error)
            else:
                if result.sources != job.plan.sources:
                    log.warning("The code has changed since %s was made.", folder.path)
                return f"ACC {result.acc:6.2f}"
        return "failed    "

    def _launch(self, overrides: list[list[str]]) -> list[str | None]:
        """Why each job failed, where it could say."""
        launcher = self._master.hydra.launcher
        shares_machine = "n_jobs" in launcher
        if shares_machine and launcher.n_jobs == 0:
            launcher.n_jobs = count_workers()
        callbacks = Callbacks(self._master)
        context = HydraContext(self._loader, callbacks)
        job = partial(run_job, self._config_dir, shares_machine)
        callbacks.on_multirun_start(config=self._master, config_name="config")
        try:
            returns = (
                Plugins.instance()
                .instantiate_launcher(context, job, self._master)
                .launch(overrides, initial_job_idx=0)
            )
        except Exception as error:  # Such as a killed worker, or no Slurm. Finished runs stand.
            log.error("The launcher failed: %s", error)
            return [None] * len(overrides)
        callbacks.on_multirun_end(config=self._master, config_name="config")
        return [returned.return_value for returned in returns]

    def _expand(self) -> list[list[str]]:
        params = as_overrides(self._master.hydra.sweeper.get("params") or {})
        given = parse_axes(self._parser, [*params, *self._master.hydra.overrides.task])
        jobs = []
        for experiment in given.pop("experiment", ["null"]):
            chosen = [] if experiment == "null" else [f"experiment={experiment}"]
            grids: Any = OmegaConf.to_container(self._compose(chosen).grids)
            axes = [parse_axes(self._parser, as_overrides(grid)) for grid in grids]
            jobs += [[*chosen, *job] for job in expand(axes, given)]
        if not jobs:
            raise UserError("No job of this experiment has all the values given. Give fewer.")
        return jobs

    def _compose(self, overrides: list[str]) -> DictConfig:
        config = self._loader.load_sweep_config(self._master, overrides)
        with open_dict(config):
            del config["hydra"]
        return config

    def _plan_jobs(self, download: bool) -> list[Job]:
        with explained(self._overrides, self._config_dir):
            jobs = [Job(overrides) for overrides in self._expand()]
        for job in jobs:
            try:
                job.plan = self._plan(job.overrides, download)
            except NotDownloadedError:
                pass  # Then the job has never run here.
            except UserError as error:
                job.failure = str(error)
        return jobs

    def _plan(self, overrides: list[str], download: bool) -> "Plan":
        with explained(overrides, self._config_dir):
            check_quickly(composed := self._compose(overrides))
            open_dataset = import_heavy("datasets.catalog").open_dataset
            config = check(composed)
        key = astuple(config.data)
        if key not in self._datasets:
            try:
                self._datasets[key] = open_dataset(config.data, download)
            except UserError as error:
                self._datasets[key] = error
        if isinstance(dataset := self._datasets[key], UserError):
            raise dataset
        return import_heavy("training.plan").plan_run(config, dataset)

    def _report(self, jobs: list[Job], labels: list[str], finished: bool = False) -> None:
        for job, label in zip(jobs, labels, strict=True):
            print(label, " ".join(job.overrides))
            if job.failure:
                print("    " + job.failure.replace("\n", "\n    "))
        states = Counter(
            "done" if finished and not (job.failure or job.shortened) else job.state for job in jobs
        )
        print(f"{len(jobs)} jobs: " + ", ".join(f"{n} {state}" for state, n in states.items()))
        if states["failed"]:
            sys.exit(1)

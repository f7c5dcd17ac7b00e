"""Would a job run with every site? It asks each, agrees on the preprocessing, and has each try one batch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from secagg_fl.coordinator.analysis.probe import Probe
from secagg_fl.coordinator.federation.cohort import asks_for_sites, form_cohort, unprotected_sites
from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.query_runner import QueryRunner, schemas_of
from secagg_fl.coordinator.federation.secure_sum import SumFailed
from secagg_fl.coordinator.federation.selecting import propose_selection
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.checks import check_bits
from secagg_fl.coordinator.fit.evaluation import Evaluator
from secagg_fl.coordinator.fit.noise import NoisePlan, deviation_for, with_enough_sites
from secagg_fl.coordinator.fit.preparation import (
    compare_sites,
    fit_preprocessing,
    needs_preprocessing,
    statistics_for,
)
from secagg_fl.coordinator.fit.rows import RowReport, telling_lost_rows
from secagg_fl.coordinator.fit.run import Run, RunOpener
from secagg_fl.coordinator.fit.schedule import config_of_round
from secagg_fl.coordinator.fit.unused import unused_settings
from secagg_fl.coordinator.settings import FitSettings, default_methods
from secagg_fl.data.preprocessing import Preprocessing
from secagg_fl.data.schema import Schema, odd_ones
from secagg_fl.errors import JobError, SetupError
from secagg_fl.model.config import ModelConfig, privacy_of, settings_of
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.protocol.refusal import MISFITS, Code
from secagg_fl.protocol.thresholds import METRICS, MODEL
from secagg_fl.runs.folder import RunFolder
from secagg_fl.runs.job import require_same_job
from secagg_fl.runs.state import RunState, latest_rows
from secagg_fl.tasks.metrics import doubts_in
from secagg_fl.tasks.readiness import AFFORDABLE_ROUNDS
from secagg_fl.tasks.request import TaskKind
from secagg_fl.tasks.trainer import unconfirmed
from secagg_fl.text import listed

TOO_OLD = "it runs an older secagg-fl, which may train but cannot be asked about its data; upgrade it"
_IF_SILENT = "; see that its worker runs, and what `secagg-fl check worker.toml` says there"


@dataclass
class Finding:
    """What a check found of one site."""

    site: RemoteSite | None = None  # if it is linked
    has_refused: bool = False
    problems: list[str] = field(default_factory=list)
    batch_runs: bool | None = None  # None if it was not tried
    affordable_rounds: float | None = None


@dataclass
class Findings:
    """What a check found of a job."""

    sites: dict[str, Finding] = field(default_factory=dict)  # by name, or by address if it never answered
    problems: list[str] = field(default_factory=list)  # of the job as a whole
    remarks: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # the job would run, but its result may be wrong
    preprocessing: Preprocessing | None = None
    mistake: SetupError | None = None  # in job.toml, which only the sites' answers could show


async def check_job_at_sites(probe: Probe, config: ModelConfig, settings: FitSettings) -> Findings:
    check_bits(settings, probe.count_sites())
    settings = with_enough_sites(settings, privacy_of(config), probe.count_sites())
    async with probe.look(settings) as federation:
        check = _Check(federation, config, settings)
        check.found.caveats, federation.progress.shows_caveats = federation.progress.caveats, False
        if probe.port_problem:
            check.found.problems.append(probe.port_problem)
        try:
            await check.run()
        except SetupError as mistake:
            check.found.mistake = mistake
        except JobError as failure:
            check.found.problems.append(f"no batch was tried, since {failure}")
        return check.found


class _Check:
    def __init__(self, federation: Federation, config: ModelConfig, settings: FitSettings) -> None:
        self.found = Findings()
        self._agreed: list[RemoteSite] = []  # on the preprocessing
        self._to_buy: dict[str, Any] | None = None  # the query for statistics that are not paid for yet
        self._federation, self._config, self._settings = federation, config, settings

    async def run(self) -> None:
        config, settings, needed = self._config, self._settings, self._federation.needed
        sites = await self._find_sites()
        if len(self.found.sites) < needed:
            self.found.problems.append(
                f"the job needs {needed} sites, and trust/ holds {len(self.found.sites)}; "
                "add the others' .crt files with `secagg-fl roster` or `secagg-fl trust`"
            )
        is_busy = any(site.info and site.info.is_busy for site in sites)
        saved = None if is_busy else self._saved_run()  # a job may be writing it
        schemas = schemas_of(sites, self._federation.selection)
        wants_preprocessing = saved is None and needs_preprocessing(config, schemas)

        for site in sites:
            self.found.sites[site.name].problems += _problems_of(site, settings, config)
        await self._propose_selection(self._blameless(sites))
        self._blame(odd_ones(schemas) if wants_preprocessing else {})
        able = self._blameless(sites)
        # Trust is judged among all, so that mending one problem does not just uncover the next.
        self._blame(_cohort_problems([site for site in sites if not site.is_teamless], settings))
        self._blame(_cohort_problems(self._blameless(sites), settings))
        usable = self._blameless(sites)
        self.found.remarks += _remarks(usable, schemas, settings, needed)

        if wants_preprocessing and len(usable) < needed:
            raise JobError(
                f"agreeing on the preprocessing takes {needed} sites, and {len(usable)} can be used. "
                "The classes and the model's fit are untested too; mend the sites and check again"
            )
        runner = QueryRunner(self._federation, usable, {})
        if wants_preprocessing:
            self.found.preprocessing = await self._fit_preprocessing(runner)
        elif saved and saved.preprocessing:
            self.found.preprocessing = Preprocessing.from_plain(saved.preprocessing)
        run = await self._open_run(saved, schemas)
        if saved and _counted_sites(saved) != {site.name for site in usable}:
            # Two totals over different sites would give away those of the sites that only one of them has.
            self.found.remarks.append(
                f"The sites' columns are not compared again, since {settings.out} began with other sites."
            )
        elif len(usable) >= needed:
            self.found.remarks += await compare_sites(runner, run)
        self._federation.progress.caveat(*unused_settings(run, sites), *unconfirmed(settings_of(config)))
        evaluator = await Evaluator.of(run, self._federation)  # tries the holdout
        rows = RowReport(run, self._federation, saved or run.state, evaluator)
        self.found.remarks += await rows.count(self._blameless(sites), self._agreed)
        await self._try_a_batch(run, able, saved)

    async def _find_sites(self) -> list[RemoteSite]:
        registry = self._federation.registry
        failures = (await QueryRunner.of(self._federation)).failures
        # One whose status could not be had has no `min_workers`.
        linked = {site.name: site for site in registry.linked() if site.min_workers}
        for name in registry.expected():
            if name in linked:
                self.found.sites[name] = finding = Finding(linked[name])
                if linked[name].is_teamless and name in failures:
                    finding.problems.append(str(failures[name]))
            else:
                why = str(failures.get(name) or registry.why_missing(name))
                why += _IF_SILENT if why.startswith("it has not ") else ""
                self.found.sites[name] = Finding(None, name not in registry.awaited(), [why])
        return [finding.site for finding in self.found.sites.values() if finding.site]

    async def _propose_selection(self, sites: list[RemoteSite]) -> None:
        """This also files the request for approval at each site."""
        runner, progress = QueryRunner(self._federation, sites, {}), self._federation.progress
        told = len(progress.caveats)
        with suppress(JobError):  # too few, which shows below
            await propose_selection(runner)
        del progress.caveats[told:]  # here they are problems
        self._blame({name: str(why) for name, why in runner.failures.items()})

    def _saved_run(self) -> RunState | None:
        """It only reads, so it needs no lock."""
        saved = RunFolder(Path(self._settings.out)).peek() if self._settings.out else None
        return saved if saved and saved.history else None

    async def _fit_preprocessing(self, runner: QueryRunner) -> Preprocessing:
        try:
            async with telling_lost_rows(self._federation, runner):
                warn = self._federation.progress.caveat
                statistics = statistics_for(runner, self._config, self._settings)
                if statistics and not statistics.saved():
                    self._to_buy = statistics.query.to_plain()
                    self.found.remarks.append("The run will first buy statistics. A check spends nothing.")
                return await fit_preprocessing(runner, self._config, self._settings, warn, may_spend=False)
        finally:
            self._agreed = runner.sites
            self._blame({name: str(why) for name, why in runner.failures.items() if why.code})

    async def _open_run(self, saved: RunState | None, schemas: dict[str, Schema]) -> Run:
        unsaved = {"out": None} | ({"start_from": None} if saved else {})
        opener = await RunOpener.open(self._config, self._settings.model_copy(update=unsaved), ExitStack())
        run = await opener.start(self.found.preprocessing, schemas)
        if saved:
            require_same_job(self._settings.out, saved.job, run.state.job, default_methods())
            self.found.remarks.append(f"{self._settings.out} holds {len(saved.history)} rounds of this job")
        return run

    async def _plan_noise(self, run: Run, sites: list[RemoteSite], number: int) -> dict[str, float]:
        """Says what noise the job will get, and returns the fields of a request that ask for it."""
        if (privacy := privacy_of(run.config)) is None or not sites:
            return {}
        if not privacy.is_in_the_sum:
            how = f"of {privacy.noise_multiplier:g}" if privacy.noise_multiplier else "that its own size sets"
            self.found.remarks.append(
                f"Each site adds the whole noise, at a multiplier {how}. With {len(sites)} sites that is "
                f"{len(sites)} times the variance that a trusted curator would add; `noise_among` shares it."
            )
            return {}
        plan, config = NoisePlan(run, self._federation, privacy), config_of_round(1, run.config, run.settings)
        try:
            await plan.count(config, sites)
        except SumFailed as error:
            self._blame({name: str(why) for name, why in error.failures.items()})
            raise JobError(str(error).replace("`min_workers`", "the job")) from None
        steps = await plan.steps(min(number, run.settings.rounds), config, sites)
        self.found.remarks.append(plan.in_words(steps, sites))
        deviation = deviation_for(privacy, steps.noise_multiplier, sites)
        return {"sample_rate": steps.sample_rate, "deviation": deviation}

    async def _try_a_batch(self, run: Run, sites: list[RemoteSite], saved: RunState | None) -> None:
        settings, rounds_done = self._settings, len(saved.history) if saved else 0
        is_over = rounds_done >= settings.rounds
        so_far = replace(run, state=saved) if saved and not is_over else run
        noise = await self._plan_noise(so_far, sites, 1 if is_over else rounds_done + 1)
        request = run.request(1, config_of_round(1, run.config, settings), query=self._to_buy, **noise)
        task = TaskSpec(TaskKind.DRY_RUN, request, run.model.blobs())
        answers, failures, *_ = await self._federation.run(task, sites)
        self._blame({name: str(why) for name, why in failures.items()})
        to_come = settings.rounds - rounds_done
        for site in sites:
            finding = self.found.sites[site.name]
            is_waiting = site.name in failures and failures[site.name].code is Code.NOT_APPROVED
            finding.batch_runs = None if is_waiting else site in answers
            metrics = dict(answers[site].metrics) if site in answers else {}
            self._federation.progress.caveat(*doubts_in(metrics))
            finding.affordable_rounds = rounds = metrics.get(AFFORDABLE_ROUNDS)
            if rounds is None or rounds >= to_come:
                continue
            short = f"its privacy budget affords {rounds:g} of the {to_come} rounds to come"
            if settings.workers_per_round and rounds:
                self.found.remarks.append(
                    f"{site.name}: {short}, which is enough only if it is seldom sampled"
                )
            else:
                knob = "lower `epsilon`" if "epsilon" in (run.config.privacy or {}) else "add noise"
                finding.problems.append(f"{short}; lower `rounds`, or {knob} under [config.privacy]")
        self.found.remarks += [
            f"the sites' own `{key}` is not called by a check"
            for key in ("trainer", "scorer")
            if getattr(run.config, key)
        ]
        if sum(why.code in MISFITS for why in failures.values()) == len(sites) >= MIN_SITES:
            raise SetupError(
                f"the model does not fit the dataset {settings.dataset!r}. Correct `model` or `loss`."
            )

    def _blameless(self, sites: list[RemoteSite]) -> list[RemoteSite]:
        return [site for site in sites if not self.found.sites[site.name].problems]

    def _blame(self, reasons: dict[str, str]) -> None:
        for name, reason in reasons.items():
            if reason not in (problems := self.found.sites[name].problems):
                problems.append(reason)


def _counted_sites(saved: RunState) -> set[str]:
    return set(latest_rows(saved.history).get("sites") or saved.history[0]["workers"])


def _problems_of(site: RemoteSite, settings: FitSettings, config: ModelConfig) -> Iterator[str]:
    """A site with any of these is sent no task."""
    if site.info is None or not site.supports(TaskKind.DRY_RUN):
        yield TOO_OLD
    else:
        if site.info.is_busy:
            yield Code.BUSY.value
        if site.info.dataset is None:
            yield Code.NO_DATASET.value
        if site.info.budget and not config.privacy:
            yield Code.NEEDS_PRIVACY.value
    if settings.mode == "relay" and MODEL not in site.discloses:
        yield Code.NOT_SHARED.value.format(about=MODEL)


def _cohort_problems(sites: Sequence[RemoteSite], settings: FitSettings) -> dict[str, str]:
    """Those that cannot be in one sum with the others. A relay's sites need not be."""
    if settings.mode == "relay":
        return {}
    cohort, failures = form_cohort(sites, quantities=[MODEL])
    sampled = settings.workers_per_round or len(cohort)
    return {name: str(why) for name, why in failures.items()} | {
        site.name: f"{asks_for_sites(site)}; raise `workers_per_round`"
        for site in cohort
        if settings.workers_per_round and site.smallest_cohort > max(sampled, len(site.team))
    }


def _remarks(
    sites: Sequence[RemoteSite], schemas: dict[str, Schema], settings: FitSettings, needed: int
) -> Iterator[str]:
    """What the job would run without."""
    if unhidden := unprotected_sites(sites, [METRICS]):
        yield (f"no loss or score is summed: too few sites withhold their metrics to hide {listed(unhidden)}")
    scoring = [s for s in sites if s.info and not s.info.budget and schemas[s.name].has_test]
    if settings.score_every and settings.holdout is None and len(scoring) < needed <= len(sites):
        yield (
            f"there will be no test scores: they need {needed} sites with a test split and no privacy "
            f"budget, and there are {len(scoring)}. Add `test_fraction` or `test` there, or `holdout` here"
        )

"""A job from start to end: open its run, go through the rounds, and try again one that fails."""

import asyncio
import inspect
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import nn

from secagg_fl.coordinator.federation.cohort import protocol_for
from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.query_runner import QueryRunner
from secagg_fl.coordinator.federation.registry import TrustUnreadable
from secagg_fl.coordinator.federation.secure_sum import SumFailed, require_enough
from secagg_fl.coordinator.federation.selecting import propose_selection
from secagg_fl.coordinator.federation.sites import Failures, RemoteSite
from secagg_fl.coordinator.fit.checks import check_bits
from secagg_fl.coordinator.fit.evaluation import Evaluator
from secagg_fl.coordinator.fit.folds import cross_validate
from secagg_fl.coordinator.fit.noise import NoisePlan, with_enough_sites
from secagg_fl.coordinator.fit.noisy_round import NoisyRound
from secagg_fl.coordinator.fit.outcome import Outcome, divergence
from secagg_fl.coordinator.fit.preparation import compare_sites, fit_preprocessing, needs_preprocessing
from secagg_fl.coordinator.fit.relay import RelayRound
from secagg_fl.coordinator.fit.round import EarlierAttempts, Overlap, Round
from secagg_fl.coordinator.fit.rows import RowReport, telling_lost_rows
from secagg_fl.coordinator.fit.run import Run, RunOpener
from secagg_fl.coordinator.fit.run_writer import UNDELIVERED, RunWriter
from secagg_fl.coordinator.fit.schedule import ConfigForRound, config_of_round
from secagg_fl.coordinator.fit.unused import unused_settings
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.coordinator.server import Server
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.errors import JobError, SetupError
from secagg_fl.model import state
from secagg_fl.model.config import ModelConfig, privacy_of, settings_of
from secagg_fl.privacy.budget import OverBudget
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.protocol.refusal import LOST_STATE, MISFITS, Code
from secagg_fl.runs.state import Record
from secagg_fl.strategies.base import StrategyFailed
from secagg_fl.strategies.factory import build_strategy
from secagg_fl.tasks.request import TaskKind
from secagg_fl.text import by_reason, listed
from secagg_fl.transport.link import STEP_SECONDS

ATTEMPTS = 4  # at one round
_PAUSE_SECONDS = 0.25  # times the attempts so far
_REDELIVERY_SECONDS = 5.0

OnRound = Callable[[Record], object]


@dataclass(frozen=True)
class Result:
    """What `fit` and `simulate` return."""

    model: nn.Module  # a copy of the config's model, with the trained weights
    history: list[Record]  # the lines of metrics.jsonl
    best: nn.Module | None = None  # with `keep_best`
    folds: Record | None = None  # with `folds`: each one's scores, and their `mean` and `sd`


class Callbacks(NamedTuple):
    """The caller's own functions, which a job calls as it goes."""

    on_round: OnRound | None = None
    config_for_round: ConfigForRound | None = None
    is_on: Callable[[int, str], bool] = lambda _round, _site: True  # only a simulation turns any site off
    has_one_source: bool = False  # a simulation dealt one dataset to the sites, so they cannot disagree


async def call(on_round: OnRound | None, record: Record) -> None:
    if on_round and inspect.isawaitable(result := on_round(record)):
        await result


async def fit(
    server: Server, config: ModelConfig, settings: FitSettings, callbacks: Callbacks, *, show_progress: bool
) -> Result:
    if not isinstance(config, ModelConfig):
        raise SetupError(f"`config` should be a ModelConfig(model=...), not a {type(config).__name__}")
    server.job = secrets.token_bytes(16) if settings.folds else b""
    if not settings.folds:
        return await _fit(server, config, settings, callbacks, show_progress)
    if config.privacy:
        raise SetupError(
            "`folds` needs the sites' scores, which `privacy` does not cover. Remove one of them."
        )
    display = ProgressDisplay(progress=show_progress)

    async def train(of_fold: FitSettings) -> list[Record]:
        assert of_fold.fold
        display.note(f"Fold {of_fold.fold[0] + 1} of {settings.folds}:")
        return (await _fit(server, config, of_fold, callbacks._replace(on_round=None), show_progress)).history

    folds = await cross_validate(settings, train)
    means = ", ".join(
        f"{name} {mean:.4g} (SD {folds['sd'][name]:.2g})" for name, mean in folds["mean"].items()
    )
    display.note(f"Mean of the folds: {means}\nWith all training rows:")
    return replace(await _fit(server, config, settings, callbacks, show_progress, folds), folds=folds)


async def _fit(
    server: Server,
    config: ModelConfig,
    settings: FitSettings,
    callbacks: Callbacks,
    show_progress: bool,
    folds: Record | None = None,
) -> Result:
    server.check_sites(settings)
    check_bits(settings, server.count_sites())
    settings = with_enough_sites(settings, privacy_of(config), server.count_sites())
    with ExitStack() as stack:
        opener = await RunOpener.open(config, settings, stack)
        folder, history, run = opener.folder, opener.state.history, opener.run
        progress = stack.enter_context(
            ProgressDisplay(settings.rounds, history, show_progress, settings.monitor)
        )
        if folder and folder.later_model:
            progress.warn(
                f"the checkpoint is of round {len(history)}, and the run had gone further. Its newest model "
                f"is now {folder.later_model}"
            )
        why, patience = settings.why_stop(history), settings.join_timeout
        if is_over := bool(why or len(history) >= settings.rounds):
            assert folder and run
            fix = f"It has stopped: {why}." if why else "Raise `rounds` to train on."
            progress.note(f"{folder.path} holds {len(history)} rounds already. {fix}")
            if not (folder.path / UNDELIVERED).exists():
                (writer := RunWriter(run, folder, progress)).restore(why)
                return _result(run, writer)
            progress.note("Offering the final model again, since some site did not get it.")
            patience = min(patience, _REDELIVERY_SECONDS)
        elif history:
            progress.note(f"Resuming: going on from the saved weights of round {len(history)}.")
            if settings.start_from:
                progress.warn("a resume does not read `start_from`. To start from it, choose another `out`")

        federation = stack.enter_context(server.federation(opener.state.run, settings, progress))
        await federation.wait_for_start(patience)
        runner = None
        if history and run and federation.selection and not is_over:
            await propose_selection(await QueryRunner.of(federation))
        if not (history and run):
            runner, fitted = await QueryRunner.of(federation), None
            await propose_selection(runner)
            if needs_preprocessing(config, runner.schemas):
                async with telling_lost_rows(federation, runner):
                    fitted = await fit_preprocessing(runner, config, settings, progress.caveat)
            run = await opener.start(fitted, runner.schemas)
            for note in () if callbacks.has_one_source else await compare_sites(runner, run):
                progress.note(note)
        progress.caveat(*unused_settings(run, federation.registry.linked()))
        evaluator = await Evaluator.of(run, federation)
        rows = RowReport(run, federation, run.state, evaluator)
        if not is_over:
            await rows.begin(runner.sites if runner else (), bool(callbacks.config_for_round))
        if isinstance(config.trainer, str) and not is_over:
            await federation.reserve_trainer(config.trainer)
        with RunWriter(run, folder, progress) as writer:
            dispatcher, writer.folds = federation.dispatcher, folds
            dispatcher.waiting = dispatcher.waiting._replace(plot=writer.plot_site)
            job = Job(run, federation, evaluator, rows, writer, callbacks)
            writer.why, writer.failure = await job.run(), job.outcome.failure()
        if not is_over:
            model_file = folder.model_file if folder else None
            progress.summary(run.state.history, model_file, writer.why, bool(writer.failure))
        return _result(run, writer)


class _BudgetsSpent(Exception):
    pass


class Job:
    """The loop over a run's rounds."""

    def __init__(
        self,
        run: Run,
        federation: Federation,
        evaluator: Evaluator,
        rows: RowReport,
        writer: RunWriter,
        callbacks: Callbacks,
    ) -> None:
        self._run, self._federation, self._evaluator, self._writer = run, federation, evaluator, writer
        self._settings, self._history, self._callbacks = run.settings, run.state.history, callbacks
        self._availability, self._progress, self._rows = federation.availability, federation.progress, rows
        self._strategy = build_strategy(
            run.settings, run.config, run.model, run.settings.seed, self._progress.caveat
        )
        self.outcome = Outcome(run, self._strategy)
        self._new_round: Callable[..., Round] = RelayRound if run.settings.mode == "relay" else Round
        if (privacy := privacy_of(run.config)) and privacy.is_in_the_sum:
            self._new_round = partial(NoisyRound, NoisePlan(run, federation, privacy))
        self._first = len(self._history) + 1
        self._begun: dict[int, asyncio.Task[Record]] = {}  # by number: this round, and perhaps the next
        self._saved = asyncio.Event()  # the round before the latest that has begun
        self._timed_until = 0.0  # the rounds so far account for all time up to here

    async def run(self) -> str | None:
        """Returns why it stopped before its last round, if it did."""
        try:
            why = self._settings.why_stop(self._history) or await self._run_rounds()
        finally:
            for round_ in self._begun.values():
                round_.cancel()
            await asyncio.gather(*self._begun.values(), return_exceptions=True)
        await self._deliver()
        return why

    async def _run_rounds(self) -> str | None:
        for number in range(self._first, self._settings.rounds + 1):
            self._begin(number)
            self._saved.set()
            try:
                record = self._rows.complete(await self._begun[number])
            except (_BudgetsSpent, OverBudget) as spent:
                if not self._history:
                    raise
                self._progress.caveat(*self.outcome.caveats())
                return str(spent)
            except StrategyFailed as error:
                raise self._failure(number, f"in round {number}, {error}", {}) from error.__cause__
            del self._begun[number]
            self._history.append(record)
            if (why := self._settings.why_stop(self._history)) or number == self._settings.rounds:
                self._progress.caveat(*self.outcome.caveats())
            elif divergence(self._run):
                self._progress.warn("the loss is climbing, so the run may diverge. Lower the learning rate")
            record |= self._progress.take_caveats()
            await self._writer.save_round(self._federation.registry.linked(), self._evaluator.details)
            self._timed_until += record["phases"].get("save", 0)
            self._progress.round_done(record)
            await call(self._callbacks.on_round, deepcopy(record))
            if why:
                return why
        return None

    def _begin(self, number: int) -> None:
        if number not in self._begun:
            self._saved = asyncio.Event()
            self._begun[number] = asyncio.create_task(self._finish_round(number, self._saved))

    def _begin_next(self, number: int, sites: Sequence[RemoteSite]) -> None:
        """Sites train the next round while this one is scored and saved, unless it could turn on that.

        State at a site could, since the site drops what a resume from the round before would need.
        """
        settings, config, callbacks = self._settings, self._run.config, self._callbacks
        has_hooks = callbacks.on_round or callbacks.config_for_round or settings.strategy
        must_wait = config.privacy or config.keeps_state or settings.score_train or settings.mode == "relay"
        could_be_last = number == settings.rounds or settings.could_stop_after_next(self._history)
        if protocol_for(sites) == 2 and not (has_hooks or must_wait or could_be_last):
            self._begin(number + 1)

    async def _finish_round(self, number: int, previous_saved: asyncio.Event) -> Record:
        changes, warn = self._callbacks.config_for_round, self._progress.caveat
        config = config_of_round(number, self._run.config, self._settings, changes, warn)
        sites: list[RemoteSite] = []
        overlap = Overlap(previous_saved, lambda: self._begin_next(number, sites))
        failing: list[str] = []
        earlier = EarlierAttempts()
        for attempt in range(1, ATTEMPTS + 1):
            # `join_timeout` has just passed for those that never came.
            only_lost = (number == self._first and attempt == 1) or bool(failing)
            current = self._new_round(
                number, config, self._run, self._strategy, self._federation, self._evaluator, overlap
            )
            try:
                sites, current.failures = await self._available(number, only_lost, failing)
                record = await self._measured(current, sites, earlier, previous_saved.is_set())
                overlap.begin_next()  # if no site was asked to score
                return record
            except (SumFailed, TrustUnreadable) as error:
                failures = current.failures | (error.failures if isinstance(error, SumFailed) else {})
                if attempt == ATTEMPTS:
                    raise self._failure(
                        number, f"round {number} failed {attempt} times: {error}", failures
                    ) from None
                self._availability.expire_statuses()
                if self._availability.could_reach_enough():
                    why = self._with_true_key(str(error)) + by_reason(failures)
                    self._progress.warn(f"round {number} failed, and will be tried again: {why}")
                    await asyncio.sleep(_PAUSE_SECONDS * attempt)
                earlier = earlier.after(failures, error.opened if isinstance(error, SumFailed) else None)
                if attempt == ATTEMPTS - 1:
                    failing = [name for name, why in failures.items() if why.code]
        raise AssertionError("the last attempt returns or raises")

    async def _available(
        self, number: int, only_lost: bool, failing: Sequence[str]
    ) -> tuple[list[RemoteSite], Failures]:
        """Waits until there are enough sites for a round, with one of any that the strategy awaits."""
        availability, patience = self._availability, self._settings.rejoin_timeout
        awaited, key = self._strategy.awaited(availability.everyone(), self._run.state.strategy)
        if awaited and not await availability.wait_for_any(awaited, patience):
            raise self._failure(
                number, f"round {number} cannot run: `{key}` still needs {listed(awaited)}", {}
            )
        sites, missing = await availability.sites(patience, only_lost=only_lost, failing=failing)
        sites = [site for site in sites if self._callbacks.is_on(number, site.name)]
        try:
            require_enough(sites, availability.needed())
        except SumFailed as error:
            raise self._failure(number, f"round {number} cannot run: {error}", missing) from None
        check_bits(self._settings, len(sites))
        self._federation.warn_of_protocol(sites)
        awaited, key = self._strategy.awaited(availability.everyone(), self._run.state.strategy)
        if awaited and missing.keys() >= set(awaited):
            raise SumFailed(f"`{key}` still needs {listed(awaited)}", missing)
        return sites, missing

    async def _measured(
        self, current: Round, sites: Sequence[RemoteSite], earlier: EarlierAttempts, is_alone: bool
    ) -> Record:
        """Where two rounds overlap, that stretch counts for the earlier."""
        began = time.perf_counter()
        if is_alone:
            _take_traffic(sites)
        record = await current.run(sites, earlier)
        if any(site.name in record["dropped"] and not site.link.lost.done() for site in sites):
            self._availability.expire_statuses()  # someone's trust/ may have changed
        ended = time.perf_counter()
        seconds, self._timed_until = ended - max(began, self._timed_until), ended
        return record | {"bytes": _take_traffic(sites), "seconds": round(seconds, 6)}

    async def _deliver(self) -> None:
        """Gives the final model to every site that could have trained it, or did."""
        run, linked = self._run, self._federation.registry.linked()
        cannot_keep = [site for site in linked if not site.supports(TaskKind.DELIVER)]
        refused = {s.name for s in linked if TaskKind.TRAIN in s.excluded_from or s.is_teamless}
        refused -= run.state.turns.keys()
        sites = [site for site in linked if site not in cannot_keep and site.name not in refused]
        request = run.request(len(self._history), settings_of(run.config))
        task = TaskSpec(TaskKind.DELIVER, request, run.model.blobs())
        seconds = min(self._settings.timeout, STEP_SECONDS)
        results = await self._federation.dispatcher.run(task, sites, 1, seconds)
        if results.failures:
            self._progress.warn(f"some sites did not get the final model{by_reason(results.failures)}")
        done = {site.name for site in (*results.answers, *cannot_keep)}
        self._writer.note_delivery(run.state.turns.keys() <= done)

    def _with_true_key(self, text: str) -> str:
        """`noise_among` raises `min_workers`."""
        is_raised = (self._run.config.privacy or {}).get("noise_among") == self._settings.min_workers
        return text.replace("`min_workers`", "`noise_among`") if is_raised else text

    def _failure(self, number: int, what: str, failures: Failures) -> Exception:
        done, reasons = number - 1, by_reason(failures)
        codes = [why.code for why in failures.values() if why.code]
        if done and Code.OVER_BUDGET in codes and not self._availability.could_reach_enough():
            return _BudgetsSpent(f"too few sites have privacy budget left for round {done + 1}{reasons}")
        if not done and len(codes) >= MIN_SITES and all(code in MISFITS for code in codes):
            return SetupError(
                f"the model does not fit the dataset {self._settings.dataset!r}. "
                f"Correct `model` or `loss`.{reasons}"
            )
        if self._run.update and Code.BAD_LAYOUT in codes:
            reasons += f"\n`finish` of the update {self._run.update!r} must return all that `groups` lists."
        if done and (out := self._settings.out):
            way_on = "Run the same job again to go on."
            if any(code in LOST_STATE for code in codes):
                way_on = f"To train on from its weights, set `start_from` to {out}, and choose another `out`."
            reasons += f"\nRound {done} is saved. {way_on}"
        return JobError(f"{self._with_true_key(what)}{reasons}")


def _take_traffic(sites: Sequence[RemoteSite]) -> dict[str, int]:
    counted = {"down": sum(s.bytes_down for s in sites), "up": sum(s.bytes_up for s in sites)}
    for site in sites:
        site.bytes_down = site.bytes_up = 0
    return counted


def _result(run: Run, writer: RunWriter) -> Result:
    model, best = run.model.module(), None
    if (weights := writer.best()) is not None:
        best = state.duplicate(model)
        state.assign(best.state_dict(keep_vars=True), run.model.spec.state, weights)
    return Result(model, run.state.history, best)

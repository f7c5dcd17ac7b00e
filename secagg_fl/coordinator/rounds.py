"""One round, from the sites' training to the scores of the new model."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from secagg_fl.coordinator.crowd import form_crowd
from secagg_fl.coordinator.remote import Absences, RemoteSite, gather
from secagg_fl.coordinator.secure_sum import Opened, Outcome, SumFailed, Summer, require_enough
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.coordinator.upload import Spools
from secagg_fl.protocol import encoding
from secagg_fl.protocol.refusal import Code
from secagg_fl.protocol.tally import Total
from secagg_fl.protocol.terms import Layout, Purpose
from secagg_fl.runs.state import Record, RunState
from secagg_fl.tasks import score, train
from secagg_fl.tasks.assignment import common_fields
from secagg_fl.tasks.joint_model import JointModel
from secagg_fl.tasks.request import Request
from secagg_fl.text import by_reason, listed
from secagg_fl.transport import messages as m
from secagg_fl.transport.link import Farewell

# A site that refuses so is not asked again until it links anew, as it does after a restart.
_LASTING = (
    *(Code.NO_DATASET, Code.NO_MODEL, Code.NO_TRAINER, Code.NO_SCORER, Code.NO_EXAMPLES, Code.NO_TEST_SPLIT),
    *(Code.UNSUPPORTED, Code.MODEL_REFUSED, Code.MODEL_DIFFERS, Code.OVER_LIMIT),
)
_BRIEF_STEP_VALUES = 2_000_000  # milliseconds of arithmetic, which need no thread


class _Done(NamedTuple):
    """A task that the sites have done. Each holds its result for the sums that follow."""

    summer: Summer
    fields: dict[RemoteSite, tuple[str, ...]]
    opened: Opened | None

    def common_fields(self, crowd: Sequence[RemoteSite]) -> tuple[str, ...]:
        return common_fields(self.fields[site] for site in crowd)


class Rounds:
    def __init__(
        self,
        settings: FitSettings,
        config: Mapping[str, Any],
        model: JointModel,
        state: RunState,
        warn: Callable[[str], None],
        show_phase: Callable[[str], None],
    ) -> None:
        self._settings, self._config, self._model, self._state = settings, dict(config), model, state
        self._warn, self._show_phase = warn, show_phase
        self._sum_numbers = itertools.count(1)
        self._sizes = train.sizes(model)
        self._bounds_layout = encoding.bounds_layout(self._sizes)
        self._last_score_layout: Layout | None = None
        self._phases: dict[str, float] = {}
        self._min_workers = 0
        self._spools = Spools()

    def close(self) -> None:
        self._spools.close()

    async def run(self, number: int, sites: list[RemoteSite], min_workers: int, absent: Absences) -> Record:
        """Raises SumFailed with the model unchanged. `absent` gains every site that drops out."""
        self._phases, self._min_workers = {}, min_workers
        with self._phase("train"):
            trained = await self._assign(train.KIND, number, sites, absent, "bounds", self._bounds_layout)
        with self._phase("bounds"):
            bounds = await trained.summer.sum(
                "bounds", trained.fields, self._layout_of_bounds, trained.opened
            )
        with self._phase("sum"):
            total = await self._sum_updates(trained, bounds)
        with self._phase("step"):
            await self._step(total)
        workers, figures = total.survivors, train.read(total)
        del total  # as large as the model
        with self._phase("score"):
            scores = await self._score(number, sites)
        dropped = {name: str(why) for name, why in sorted(absent.items()) if name not in workers}
        return {
            "round": number,
            "workers": workers,
            "dropped": dropped,
            **figures,
            **scores,
            "phases": self._phases,
        }

    async def _assign(
        self,
        kind: str,
        number: int,
        sites: list[RemoteSite],
        absent: Absences,
        purpose: Purpose,
        guess: Layout | None,
    ) -> _Done:
        """Has every site do a task. Terms for the `guess` at the next sum's layout ride along."""
        settings, blobs, turns = self._settings, self._model.blobs(), self._state.turns
        request = Request(
            dataset=settings.dataset, round=number, seed=settings.seed, config=self._config, turns=turns
        )
        task = m.Task(kind=kind, body=request.encode(), blobs=tuple((b.digest, len(b.data)) for b in blobs))
        summer = Summer(
            self._state.run,
            self._sum_numbers,
            task.digest(),
            self._min_workers,
            absent,
            self._warn,
            self._spools,
        )
        terms = None if guess is None else summer.terms(purpose, sites, guess)
        task = task.model_copy(update={"terms": terms})
        required = train.REQUIRED_FIELDS if kind == train.KIND else score.REQUIRED_FIELDS

        async def assign(site: RemoteSite) -> m.Ready:
            ready = await site.assign(task, blobs, settings.timeout)
            if not required.issubset(ready.fields):
                raise site.hang_up(Farewell.BAD_MESSAGE, "its answer lacks the fields of the task")
            return ready

        answers = await gather(sites, assign, absent)
        for site in sites:
            code = absent[site.name].code if site not in answers else None
            if code in _LASTING or (code is Code.MISFIT and site.name not in turns):
                site.barred[kind] = absent[site.name]
        shares = {site: ready.shares for site, ready in answers.items() if ready.shares}
        return _Done(
            summer, {site: ready.fields for site, ready in answers.items()}, terms and Opened(terms, shares)
        )

    def _layout_of_bounds(self, _: Sequence[RemoteSite]) -> Layout:
        return self._bounds_layout

    async def _sum_updates(self, trained: _Done, bounds: Outcome) -> Total:
        def layout(crowd: Sequence[RemoteSite]) -> Layout:
            bits = self._settings.bits
            groups = encoding.scaled_groups(self._sizes, bounds.total.words, len(crowd), bits)
            return Layout(trained.common_fields(crowd), groups, bits)

        total, _ = await trained.summer.sum("main", bounds.remaining, layout)
        if not train.is_plausible(total):
            raise SumFailed("the sites' weights do not add up to more than zero")
        if left := sorted(set(bounds.total.survivors) - set(total.survivors)):
            self._warn(
                f"{listed(left)} left between the two sums; its bounds still set this round's precision"
            )
        return total

    async def _step(self, total: Total) -> None:
        if total.layout.size < _BRIEF_STEP_VALUES:
            train.apply(total, self._model)
        else:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
                await asyncio.to_thread(train.apply, total, self._model, threads.map)

    async def _score(self, number: int, sites: list[RemoteSite]) -> dict[str, Any]:
        """A round stands without its scores, so a failure here is only a warning."""
        absent: Absences = {}
        able = []
        for site in sites:
            if barred := site.barred.get(score.KIND):
                absent[site.name] = barred
            elif train.KIND not in site.barred and not site.link.lost.done():
                able.append(site)
        crowd = form_crowd(able, absent)
        try:
            require_enough(crowd, self._min_workers)
            scored = await self._assign(score.KIND, number, crowd, absent, "main", self._last_score_layout)
            total, _ = await scored.summer.sum(
                "main", scored.fields, lambda crowd: Layout(scored.common_fields(crowd)), scored.opened
            )
        except SumFailed as failure:
            if len(absent) == len(sites) and all(why.code is Code.NO_TEST_SPLIT for why in absent.values()):
                self._warn("no test scores: no site has a test split")
            else:
                self._warn(f"no test scores: {failure}{by_reason(absent)}")
            return {}
        self._last_score_layout = total.layout
        failed = {
            name: why
            for name, why in absent.items()
            if name not in total.survivors and why.code is not Code.NO_TEST_SPLIT
        }
        if failed:
            self._warn(f"some sites are not in the test scores{by_reason(failed)}")
        return {"test": score.read(total)}

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._show_phase(name)
        began = time.perf_counter()
        yield
        self._phases[name] = round(time.perf_counter() - began, 6)

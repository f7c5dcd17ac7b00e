"""Judges a run when it ends, since one that diverged or learnt nothing runs to its end like any other."""

from collections import Counter
from collections.abc import Iterator, Sequence

from secagg_fl.coordinator.fit.run import Run
from secagg_fl.model.config import output_of
from secagg_fl.runs.state import Record
from secagg_fl.strategies.base import Wrapper
from secagg_fl.text import by_reason, listed

_CLIMB = 10  # times the first loss
_POOR_LOG_LOSS = 5.0  # below this, a classifier that began nearly perfect has only got worse
_ABSURD_LOG_LOSS, _ABSURD_LOSS = 1e3, 1e20


class Outcome:
    """Make it before the job's first round, as it remembers the weights."""

    def __init__(self, run: Run, strategy: Wrapper) -> None:
        self._run, self._strategy = run, strategy
        self._began_at, self._began_with = len(run.state.history), run.model.digests()
        self._is_meant_to_move = run.config.optimizer_args.get("lr") != 0

    def failure(self) -> str | None:
        """Why the model is of no use, if so."""
        run = self._run
        if climbed := divergence(run):
            return f"the run diverged: {climbed}. Lower the learning rate, and choose another `out`"
        if self._began_at or len(self._unchanged()) < len(run.model.trainable or run.model.sizes):
            return None
        if why := self._strategy.held_back(run.state.strategy):
            return f"the model is as it began, since {why}. Raise `rounds`"
        if not self._is_meant_to_move:
            return None
        own = {"`trainer`": run.config.trainer, "`strategy`": run.settings.strategy}
        check = "".join(f" that the {key} changes the model in place, and" for key in own if own[key])
        return f"the update was zero, so the model is as it began. Check{check} that the rate is not too low"

    def caveats(self) -> Iterator[str]:
        history = self._run.state.history
        trained = sum(bool(record["workers"]) for record in history[self._began_at :])
        # One round may be a single step, which a layer of zeros blocks. A bias before a norm has no gradient.
        unchanged = [name for name in self._unchanged() if trained > 1 and not name.endswith("bias")]
        if failure := self.failure():
            yield failure
        elif why := self._strategy.held_back(self._run.state.strategy):
            yield f"the updates of round {len(history)} are not in the model, since {why}. Raise `rounds`"
        elif unchanged and self._is_meant_to_move and self._run.model.trainable:
            yield (
                f"training did not change {listed(unchanged)}. Such a tensor gets no gradient, or steps too "
                "small for its type. If that is meant, set its requires_grad to False"
            )
        if (settings := self._run.settings).is_watching and settings.best_round(history) is None:
            yield (
                f"no round has the metric {settings.monitor}, so `keep_best`, `patience` and `stop_at` had "
                "no effect. Set `monitor` to one that metrics.jsonl holds"
            )
        if unfrozen := self._unfrozen():
            yield (
                f"the sites changed {listed(unfrozen)}, which `model` has frozen. Freeze the same in their "
                "`site_model`, as only weights travel"
            )
        if absent := _mostly_absent(history):
            yield f"the model has seen little of these sites' data{by_reason(absent)}"

    def _unfrozen(self) -> list[str]:
        """A trainer may unfreeze layers by design, and a wholly frozen `model` only gives weights."""
        config, model = self._run.config, self._run.model
        if config.trainer or not (config.site_model and model.trainable):
            return []
        digests, frozen = (
            model.digests(),
            [n for n, p in config.model.named_parameters() if not p.requires_grad],
        )
        return [name for name in frozen if digests.get(name) != self._began_with.get(name)]

    def _unchanged(self) -> list[str]:
        model = self._run.model
        digests = model.digests()
        return [name for name in model.trainable or model.sizes if digests[name] == self._began_with[name]]


def divergence(run: Run) -> str | None:
    """Says how a loss of the latest round is far above the first, or beyond all reason."""
    config, history = run.config, run.state.history
    is_log_loss = output_of(config) not in ("value", None) and not callable(config.loss)
    climb = _CLIMB**2 if run.settings.workers_per_round else _CLIMB  # other sites have other losses
    absurd = _ABSURD_LOG_LOSS if is_log_loss and not (config.trainer or config.scorer) else _ABSURD_LOSS
    for name, last in _losses(history[-1]).items():
        first = next(losses[name] for losses in map(_losses, history) if name in losses)
        if first > 0 and last > max(climb * first, _POOR_LOG_LOSS * is_log_loss):
            return f"the {name} climbed from {first:.4g} to {last:.4g}"
        if last > (absurd if last >= first else _ABSURD_LOSS):
            return f"the {name} is {last:.4g}"
    return None


def _losses(record: Record) -> dict[str, float]:
    parts = {f"{part} loss": record.get(part, {}) for part in ("test", "holdout", "on_train", "train")}
    return {name: scores["loss"] for name, scores in (parts | {"loss": record}).items() if "loss" in scores}


def _mostly_absent(history: Sequence[Record]) -> dict[str, str]:
    missed = Counter(name for record in history for name in record["dropped"])
    reasons = {name: why for record in history for name, why in record["dropped"].items()}
    return {
        name: f"missed {count} of {len(history)} rounds, last because {reasons[name]}"
        for name, count in missed.items()
        if 2 * count > len(history)
    }

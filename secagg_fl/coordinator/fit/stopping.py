"""Which round is the best so far, and when to stop. Both follow from the history alone."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from secagg_fl.runs.state import Record
from secagg_fl.settings import Positive, Settings

_PARTS = ("test", "holdout", "on_train", "train")
# Words of a metric's name, each perhaps with a number after it.
_LOWER = re.compile(
    r"(.*(loss|losses|error|errors|mae|mse)|err|r?msle|rmsd|[sw]?mape|mase|nll|entropy|kld?|divergence|deviance|"
    r"brier|ece|crps|perplexity|ppl|bp[bcd]|[cetw]er|hd|hausdorff|as?sd|distance|fid|lpips|f[dnp]r|cost)\d*"
)
_HIGHER = re.compile(
    r"(.*(accuracy|auc|auroc)|b?acc|auprc?|m?ap|precision|recall|f\d|fbeta|dice|dsc|m?iou|jaccard|r2|kappa|mcc|"
    r"sensitivity|specificity|[np]pv|t[np]r|bleu|rougel?|meteor|psnr|ssim|cindex|concordance|ndcg|mrr|"
    r"correlation|pearson|spearman)\d*"
)


def _metric_name(name: str) -> str:
    part, _, metric = name.partition(".")
    if name != "loss" and not (part in _PARTS and metric):
        raise ValueError(f'should be "loss", or a metric under {", ".join(_PARTS)}, such as "test.accuracy"')
    return name


def _direction(monitor: str) -> tuple[bool, bool]:
    """Whether higher is better, and whether the name leaves no doubt of that."""
    words = re.findall("[a-z0-9]+", monitor.lower().replace("c_index", "cindex"))
    lower, higher = (any(map(known.fullmatch, words)) for known in (_LOWER, _HIGHER))
    if {"neg", "negative", "minus", "inverse"} & set(words) or lower == higher:
        return not re.search("loss|error|mae|mse", monitor.lower().replace("c_index", "cindex")), words[
            -1:
        ] == ["loss"] and higher
    return higher, True


class Stopping(Settings):
    """The keys that watch one metric."""

    monitor: Annotated[str, AfterValidator(_metric_name)] = "test.loss"
    maximize: bool | None = None
    patience: Positive | None = None
    stop_at: Annotated[float, Field(allow_inf_nan=False)] | None = None
    keep_best: bool = False

    @property
    def is_watching(self) -> bool:
        return self.keep_best or self.patience is not None or self.stop_at is not None

    def guessed_direction(self) -> Iterator[str]:
        higher, is_known = _direction(self.monitor)
        if self.is_watching and self.maximize is None and not is_known:
            yield (
                f"{'higher' if higher else 'lower'} values of {self.monitor} are taken as better, so it is "
                f"{'maximised' if higher else 'minimised'}. Set `maximize` to say which is right"
            )

    def monitored(self, record: Record) -> float | None:
        part, _, metric = self.monitor.partition(".")
        value: float | None = record.get(part, {}).get(metric) if metric else record.get(part)
        return value

    def best_round(self, history: Sequence[Record]) -> int | None:
        """Of equals, the first."""
        scored = self._scored(history)
        return max(scored, key=scored.__getitem__) if scored else None

    def why_stop(self, history: Sequence[Record]) -> str | None:
        if not self.is_watching or (best := self.best_round(history)) is None:
            return None
        scored, value = self._scored(history), self.monitored(history[best - 1])
        if self.stop_at is not None and scored[best] >= self._sign * self.stop_at:
            return f"{self.monitor} reached {value:.6g} in round {best}, and `stop_at` is {self.stop_at:g}"
        if self.patience and sum(number > best for number in scored) >= self.patience:
            return (
                f"{self.monitor} was best in round {best}, at {value:.6g}, and `patience` is {self.patience}"
            )
        return None

    def could_stop_after_next(self, history: Sequence[Record]) -> bool:
        if self.patience is None or self.stop_at is not None:
            return self.stop_at is not None
        best = self.best_round(history) or 0
        return sum(number > best for number in self._scored(history)) + 1 >= self.patience

    @property
    def _sign(self) -> int:
        higher = _direction(self.monitor)[0] if self.maximize is None else self.maximize
        return 1 if higher else -1

    def _scored(self, history: Sequence[Record]) -> dict[int, float]:
        sign = self._sign
        return {r["round"]: sign * value for r in history if (value := self.monitored(r)) is not None}

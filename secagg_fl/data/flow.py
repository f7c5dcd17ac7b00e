"""What becomes of a dataset's rows on their way to a model: those left out, and the values replaced."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sized
from typing import Any

from secagg_fl.data.images import faults as images
from secagg_fl.data.names import LABEL, ticked
from secagg_fl.data.preprocessing import Preprocessing, is_clipped, is_missing, require_columns
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.text import listed

LEFT_OUT = {
    "empty": "empty",
    "skipped": "skipped",
    "unreadable": "not readable as an image",
    "not_selected": "outside the selection",
    "no_label": "without a label",
    "incomplete": "with a missing input",
    "other_class": "in no class of the model",
}
LOST_ROWS = ("unreadable", "no_label", "other_class")  # the other reasons lose no example
DOUBTFUL_VALUES = ("unknown_category", "clipped")  # a missing value is ordinary
_MAX_COLUMNS, _OTHER_COLUMNS = 500, "(other columns)"  # beyond so many, columns are counted together

Key = tuple[str, str]  # a group and a name in it, such as ("left_out", "empty") or ("missing", "age")
Flow = dict[str, Any]  # one split's counts, as metrics.jsonl holds them
USED, UNREACHED, OTHER_CLASS = ("used", ""), ("unreached", ""), ("left_out", "other_class")


def count_keys(preprocessing: Preprocessing | None) -> list[Key]:
    """They follow from the job alone, so all sites have the same."""
    keys, names = [USED, UNREACHED, *(("left_out", reason) for reason in LEFT_OUT)], _names(preprocessing)
    for feature in preprocessing.features if preprocessing else ():
        other = "clipped" if feature.categories is None else "unknown_category"
        keys += [("missing", names[feature.name]), (other, names[feature.name])]
    if preprocessing and preprocessing.kind == "pictures":
        keys += [("images", fault) for fault in images.FAULTS]
    return list(dict.fromkeys(keys))


def count(
    rows: Sized | None,
    left_out: Mapping[str, int],
    preprocessing: Preprocessing | None,
    only: Callable[[str], Collection[str]] | None = None,
) -> Counter[Key]:
    """`left_out` is what the reader left out. With `only`, a column's other values pass as known."""
    counts = Counter({("left_out", reason): number for reason, number in left_out.items()})
    counts[USED] = 0 if rows is None else len(rows)
    if not (isinstance(rows, Rows) and preprocessing):
        return counts
    require_columns(rows, (feature.name for feature in preprocessing.features))
    used = rows

    def is_outside(name: str, known: Collection[str]) -> Array:
        column = used.columns[name]
        may_count = column.looked_up(dict.fromkeys(only(name), 0)) >= 0 if only else column.present
        return may_count & (column.looked_up(dict.fromkeys(known, 0)) < 0)

    if preprocessing.classes and not preprocessing.private:
        outside = is_outside(LABEL, preprocessing.labels)
        counts[OTHER_CLASS] = int(outside.sum())
        counts[USED] -= counts[OTHER_CLASS]
        if not only and outside.any():  # with `only`, the counts must not show a column class by class
            used = rows.take(~outside)
    if isinstance(used, images.ImageRows):
        for fault, those in used.faults(preprocessing.picture_range).items():
            counts["images", fault] = int(those.sum())
    names = _names(preprocessing)
    for feature in preprocessing.features:
        column, name = used.columns[feature.name], names[feature.name]
        counts["missing", name] += int(is_missing(column, feature).sum())
        if feature.categories is None:
            counts["clipped", name] += int(is_clipped(column.numbers, feature).sum())
        else:
            counts["unknown_category", name] += int(is_outside(feature.name, feature.categories).sum())
    return counts


def _names(preprocessing: Preprocessing | None) -> dict[str, str]:
    features = sorted(preprocessing.features if preprocessing else (), key=lambda f: f.categories is None)
    return {f.name: f.name if place < _MAX_COLUMNS else _OTHER_COLUMNS for place, f in enumerate(features)}


def flow_of(counts: Mapping[Key, int]) -> Flow:
    """Within a group, counts of zero are not listed. A group that was not counted is absent."""
    groups: dict[str, dict[str, int]] = {}
    for (group, name), number in counts.items():
        if name:
            groups.setdefault(group, {}).update({name: number} if number else {})
    read = counts[USED] + sum(groups.setdefault("left_out", {}).values())
    unreached = {"unreached": counts[UNREACHED]} if counts.get(UNREACHED) else {}
    return {"read": read, "used": counts[USED], **unreached, **groups}


def total_of(flows: Collection[Flow], group: str) -> Counter[str]:
    return sum((Counter(flow.get(group)) for flow in flows), Counter[str]())


def faults_in(flows: Collection[Flow]) -> set[str]:
    lost = total_of(flows, "left_out").keys() & set(LOST_ROWS)
    return lost | set(total_of(flows, "images")) | {kind for kind in DOUBTFUL_VALUES if total_of(flows, kind)}


def by_column(counts: Counter[str]) -> str:
    return listed((f"{number} in {ticked(name)}" for name, number in counts.most_common()), 6)


def by_cause(left_out: Mapping[str, int]) -> str:
    return ", ".join(
        f"{left_out[reason]} {words}" for reason, words in LEFT_OUT.items() if reason in left_out
    )


def in_words(flows: Mapping[str, Flow]) -> str:
    """`flows` are by split."""
    left_out, missing = (total_of(flows.values(), group) for group in ("left_out", "missing"))
    text = f"{sum(flow['read'] for flow in flows.values())} rows read, "
    text += f"{left_out.total()} left out ({by_cause(left_out)}), " if left_out else "none left out, "
    text += " and ".join(f"{flow['used']} to {split}" for split, flow in flows.items())
    return text + (f". Missing values filled in: {by_column(missing)}" if missing else "")

"""A folder's files, and whether its subfolders can be classes."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from secagg_fl.data.names import code_of, ticked, tidy
from secagg_fl.errors import SetupError
from secagg_fl.text import listed, os_reason, printable

_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin")
_ROLES = {
    "train": "train|training",
    "test": "test|testing|holdout",
    "val": "val|valid|validation|dev|eval",
    "images": "images?|imgs?|jpegimages|imagestr",
    "masks": r"masks?|labels?|labelstr|annotations?|segmentation\w*|gt|ground[\W_]?truths?",
}
_SPLITS = ("train", "test", "val")
_MASK_FILE = re.compile(r"(?i)(.+?)[\W_](?:mask|seg|segmentation|label|gt)(?:[\W_]?\d+)?")


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Those that a person sees there, at any depth. A folder comes too, with a slash at its end."""
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {os_reason(error)}. Check its permissions.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _LITTER:
            continue
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in ("", *files_in(Path(entry), (*above, real))))
        else:
            yield entry.name


def _by_role(names: Iterable[str]) -> list[dict[str, str]]:
    """Names that differ only in a role, as seg_train and seg_test do, and valid and not_valid do not."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        for role, words in _ROLES.items():
            if match := re.fullmatch(rf"(?i)(.*[\W_])?(?:{words})[\W_]?(?:set|data|images|imgs|\d+)?", name):
                groups[(match[1] or "").lower()].setdefault(role, name)
                break
    return list(groups.values())


def _splits(names: Iterable[str]) -> dict[str, str]:
    found = ({role: group[role] for role in _SPLITS if role in group} for group in _by_role(names))
    return max(found, key=len, default={})


def _subfolders(images: Iterable[str]) -> defaultdict[tuple[str, ...], set[str]]:
    below: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in {tuple(name.split("/")[:-1]) for name in images}:
        for depth, name in enumerate(path):
            below[path[:depth]].add(name)
    return below


def refuse_other_layouts(folder: Path, images: Iterable[str]) -> None:
    """Folders of splits or of masks would pass for classes, or for examples of one."""
    below = _subfolders(images)
    for path, names in sorted(below.items()):
        for group in (group for group in _by_role(names) if {"images", "masks"} <= group.keys()):
            found = f"{folder.joinpath(*path)} holds {ticked(group['images'])} and {ticked(group['masks'])}"
            fix = "To segment, list the pairs in a table, and set `image` and `mask`; or move the masks out"
            raise SetupError(printable(f"{found}, and masks are no examples of a class. {fix}.", 2000))
    top: tuple[str, ...] = ()
    while len(below[top]) == 1 and "train" not in _splits(below[top]):  # as an archive unpacks
        top = (*top, *below[top])
    names, place, splits = below[top], folder.joinpath(*top), _splits(below[top])
    # Alone, "train" may be a class of vehicles and "test" one beside "control", unless it holds classes.
    inner = below[(*top, *splits.values())]
    if len(splits) < 2 and not (splits and len(inner) > 1 and (len(names) == 1 or inner & names)):
        return
    keys = zip(("train", "test"), splits.values(), strict=False)
    fix = "Set " + " and ".join(f"{key} = {(place / name).as_posix()!r}" for key, name in keys)
    if "train" not in splits:
        fix = "Move each split to a folder of its own, and name those in `train` and `test`"
    found = f"{place} holds {listed(map(ticked, splits.values()))}, and a split is no class"
    raise SetupError(printable(f"{found}. {fix}. If they are classes, rename them.", 2000))


def misplaced(images: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """What may be meant as it is, but seldom is: each doubt, and the images that it is about."""

    def within(*folders: str) -> list[str]:
        starts = tuple(f"{folder}/" for folder in folders)
        return [image for image in images if image.startswith(starts)]

    below = _subfolders(images)
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(classes := below[()]):
        spellings[code_of(name)].append(name)
    for names in (names for names in spellings.values() if len(set(map(tidy, names))) > 1):
        fix = "If they differ, rename one; if not, move their images into one"
        yield f"{listed(map(ticked, names))} are one class. {fix}", within(*names)
    for name in sorted(classes):
        inner, counts_as = below[name,], f"count as the class {ticked(name)}"
        if len(splits := _splits(inner)) > 1:
            fix = "Arrange them as train/CLASS and test/CLASS, and name those in `train` and `test`"
            yield (
                f"{listed(map(ticked, splits.values()))} both {counts_as}, in one split. {fix}",
                within(name),
            )
            continue
        others = {n for n in inner if not n.isdigit() and name not in spellings.get(code_of(n), [name])}
        if len(classes) == 1 and _seem_classes(inner) and all(image.count("/") > 1 for image in images):
            others = inner
        if others:
            fix = "If they are classes, move them up, or name the folder that holds them"
            those = within(*(f"{name}/{other}" for other in others))
            yield f"its subfolders {listed(map(ticked, sorted(others)))} {counts_as}. {fix}", those
    stems = {name: name.rpartition(".")[0] for name in images}
    known = set(stems.values())
    if masks := [n for n, stem in stems.items() if (m := _MASK_FILE.fullmatch(stem)) and m[1] in known]:
        yield f"{listed(masks, 5)} seem to be masks, and count as examples. Move them out", masks


def _seem_classes(names: Collection[str]) -> bool:
    """Folders of patients or of dates have numbers, which do not begin at 0."""
    return len(names) > 1 and ("0" in names or not any(re.search(r"\d", name) for name in names))

"""Cuts one dataset into the folders of several sites."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.starter.folder import init
from secagg_fl.text import os_reason
from secagg_fl.transport.identity import KEY_FILE, Member
from secagg_fl.transport.trust import TrustFolder

Rows = tuple[NDArray[Any], NDArray[Any]]  # x and y

MARK = "# Written by the local launcher, which replaces this file each time it starts.\n"


def is_launchers(file: Path) -> bool:
    return file.is_file() and read_text(file).startswith(MARK)


def make_sites(
    root: Path,
    shares: Mapping[str, float],
    coordinator: Member,
    dataset: str,
    train: Rows,
    test: Rows | None,
) -> dict[Member, int]:
    """Makes `root`/NAME for each share of the shuffled rows. Returns each site's number of examples.

    The sites trust each other and the coordinator. Those of an earlier call keep their keys.
    """
    for name in shares:
        _refuse_to_replace(root / name)
    cuts = {"train": _cut(train, shares)} | ({} if test is None else {"test": _cut(test, shares)})
    if not all(len(y) for _, y in cuts["train"].values()):
        raise SetupError(f"{len(train[1])} examples are too few for {len(shares)} sites. Use fewer sites.")
    try:
        for name in shares:
            (root / name).mkdir(parents=True, exist_ok=True)
            settings = _settings(coordinator.name, dataset, list(cuts))
            (root / name / "worker.toml").write_text(settings, encoding="utf-8")
            for split, parts in cuts.items():
                np.savez(root / name / f"{split}.npz", x=parts[name][0], y=parts[name][1])
        sites = [init(root / name) for name in shares]
        for name in shares:
            for member in (coordinator, *sites):
                (TrustFolder(root / name).path / f"{member.name}.crt").write_bytes(member.certificate)
    except OSError as error:
        raise SetupError(f"cannot write to {root}: {os_reason(error)}. Choose another folder.") from None
    return {site: len(y) for site, (_, y) in zip(sites, cuts["train"].values(), strict=True)}


def _refuse_to_replace(folder: Path) -> None:
    in_use = any((folder / file).exists() for file in (KEY_FILE, "worker.toml", "train.npz", "test.npz"))
    if in_use and not is_launchers(folder / "worker.toml"):
        raise SetupError(f"{folder} holds a site that the launcher did not make. Choose another folder.")


def _cut(rows: Rows, shares: Mapping[str, float]) -> dict[str, Rows]:
    x, y = rows
    ends = np.rint(np.cumsum(list(shares.values())) / sum(shares.values()) * len(y)).astype(int)
    parts = np.split(np.random.default_rng(0).permutation(len(y)), ends[:-1])
    return {name: (x[part], y[part]) for name, part in zip(shares, parts, strict=True)}


def _settings(coordinator: str, dataset: str, splits: list[str]) -> str:
    lines = [
        f"coordinator = {quoted(coordinator)}",
        'listen = "127.0.0.1:0"',
        "threads = 1",
        f"\n[datasets.{quoted(dataset)}]",
        *(f'{split} = "{split}.npz"' for split in splits),
    ]
    return MARK + "".join(f"{line}\n" for line in lines)


def quoted(text: str) -> str:
    """As a TOML string."""
    return json.dumps(text, ensure_ascii=False)

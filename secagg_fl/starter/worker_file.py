"""Fits a site's worker.toml to a roster, and keeps all else in it, comments too."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import tomlkit
from tomlkit.exceptions import TOMLKitError

from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.settings import read_toml, unknown
from secagg_fl.starter import save_settings, starter_text
from secagg_fl.text import listed
from secagg_fl.transport.address import parse_listen
from secagg_fl.transport.roster import Roster

_STARTER = tomllib.loads(starter_text("worker.toml"))
_EXAMPLE = re.compile(r'(?m)^(\[datasets\.example\].*\n)(train = "train\.npz")')


@dataclass
class WorkerFile:
    """A worker.toml, with edits that wait for `write`."""

    path: Path
    text: str
    values: dict[str, Any]
    edits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls(path, starter_text("worker.toml"), deepcopy(_STARTER), ["a new file"])
        values = read_toml(path)
        for key in ("datasets", "coordinators"):
            tables = values.get(key, {})
            if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
                raise SetupError(f"{path}: each entry of `{key}` should be a table, as in [{key}.NAME].")
        if not isinstance(values.get("coordinator", ""), str):
            raise SetupError(f"{path}: `coordinator` should be one name, in quotes.")
        return cls(path, read_text(path), values)

    @property
    def coordinators(self) -> list[str]:
        return list(dict.fromkeys([self.values["coordinator"], *self.values.get("coordinators", {})]))

    def serve(
        self,
        roster: Roster,
        last: Roster | None,
        *,
        known: Collection[str],
        datasets: Sequence[str],
        keys: Mapping[str, Any],
        listen: str | None,
    ) -> None:
        """`known` are the members that the site knew before. `datasets` are NAME or NAME=FILE."""
        name, first = roster.coordinator, self.values.get("coordinator")
        is_unused = first is None or (first == _STARTER["coordinator"] and first not in known and not last)
        if is_unused and not self.values.get("coordinators"):
            self._set(("coordinator",), name)
            if roster.address and not listen and self.values.get("listen") == _STARTER["listen"]:
                self._set(("listen",), None)
        elif first is None:
            raise SetupError(f"{self.path}: `coordinator` is missing: add it")
        is_further = name not in self.coordinators
        if is_further and not datasets:
            self.notes.append(
                f"This site serves {listed(self.coordinators)}, and gives {name} nothing. To serve it too, "
                f"join again with --dataset NAME for each dataset that it may use. That adds its table "
                f"[{_dotted(('coordinators', name))}] to {self.path}."
            )
            return
        self._add_datasets(name, datasets, keys)
        self._link(roster, listen, is_new=is_further, is_moved=last is None or last.address != roster.address)
        if self._lacks_data() and self._served(name) == ["example"]:
            self.notes.append(f"{self.path} names no data yet. Add --dataset NAME=FILE, or edit it.")
        else:
            self.notes.append(f"{name} may use these datasets: {listed(self._served(name))}.")

    def keep_sites(self, coordinator: str, members: Collection[str]) -> None:
        """Of one that has no roster, before trust/ gains another's members."""
        if "sites" not in self.values.get("coordinators", {}).get(coordinator, {}):
            self._set(("coordinators", coordinator, "datasets"), self._served(coordinator))
            self._set(("coordinators", coordinator, "sites"), sorted({*members} - {*self.coordinators}))

    def write(self) -> None:
        if self.edits:
            save_settings(self.path, self.text)

    def _served(self, coordinator: str) -> list[str]:
        if table := self.values.get("coordinators", {}).get(coordinator):
            names = table.get("datasets", [])
            return list(names) if isinstance(names, list) else [names]
        return list(self.values.get("datasets", {})) if coordinator == self.values["coordinator"] else []

    def _lacks_data(self) -> bool:
        """Whether it still has the starter's example, with no file behind it."""
        is_example = self.values.get("datasets", {}).get("example") == _STARTER["datasets"]["example"]
        return is_example and not (self.path.parent / "train.npz").exists()

    def _add_datasets(self, coordinator: str, entries: Sequence[str], keys: Mapping[str, Any]) -> None:
        files = {name: file for name, _, file in (entry.partition("=") for entry in entries)}
        if len(files) < len(entries) or "" in files:
            raise SetupError("give each --dataset a name of its own, as in --dataset patients=patients.csv")
        if keys and not files:
            raise SetupError("--label, --ignore and --test-fraction need --dataset NAME=FILE.")
        if not 0 <= keys.get("test_fraction", 0) < 1:
            raise SetupError("--test-fraction should be from 0 to below 1, such as 0.25.")
        first, has_tables = self.values["coordinator"], bool(self.values.get("coordinators"))
        is_alone = coordinator == first and not has_tables
        if coordinator != first:  # without a list of its own, the first would get the new datasets too
            self._set(("coordinators", first, "datasets"), self._served(first))
        elif is_alone and files and "example" not in files and self._lacks_data():
            self.text = _EXAMPLE.sub(r"# \1# \2", self.text)
            self.values = tomllib.loads(self.text)
        for name, file in files.items():
            self._add_dataset(coordinator, name, {"train": self._locate(file), **keys} if file else keys)
        if files and not is_alone:
            served = list(dict.fromkeys([*self._served(coordinator), *files]))
            self._set(("coordinators", coordinator, "datasets"), served)

    def _add_dataset(self, coordinator: str, name: str, keys: Mapping[str, Any]) -> None:
        tables = self.values.get("datasets", {})
        if name not in tables and "train" not in keys:
            problem = unknown(f"dataset {name!r}", name, tables) if tables else f"unknown dataset {name!r}"
            raise SetupError(f"{self.path}: {problem}. For a new one, write --dataset NAME=FILE.")
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
        if name in tables:
            if "ignore" in plain:  # a column that was kept from jobs stays so
                before = tables[name].get("ignore", [])
                before = before if isinstance(before, list) else [before]
                plain["ignore"] = before + [column for column in plain["ignore"] if column not in before]
            shared = [c for c in self.coordinators if c != coordinator and name in self._served(c)]
            if any(tables[name].get(key) != value for key, value in plain.items()) and (
                shared or "train" not in tables[name]
            ):
                why = f"also serves {listed(shared)}" if shared else "is not read from a file"
                raise SetupError(f"the dataset {name!r} {why}. Edit it in {self.path}, or use another name.")
        for key, value in plain.items():
            self._set(("datasets", name, key), value)

    def _locate(self, file: str) -> str:
        """From the working folder to the member's, which may be moved with its data."""
        path, folder = Path(file).expanduser().absolute(), self.path.parent.absolute()
        if "*" not in path.name and not path.exists():
            raise SetupError(f"--dataset: there is no {path}. Check the path.")
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()

    def _link(self, roster: Roster, listen: str | None, *, is_new: bool, is_moved: bool) -> None:
        """An address that the operator chose stays until the roster's changes."""
        name = roster.coordinator
        table = self.values.get("coordinators", {}).get(name, {})
        is_on_top = name == self.values["coordinator"] and "connect" not in table
        key = ("connect",) if is_on_top else ("coordinators", name, "connect")
        dials = "connect" in (self.values if is_on_top else table)
        if listen:
            try:
                self._set(("listen",), str(parse_listen(listen)))
            except ValueError as error:
                raise SetupError(f"--listen {error}") from None
            self._set(key, None)
        elif roster.address and (is_moved if dials else is_new or "listen" not in self.values):
            self._set(key, str(roster.address))
        elif dials:
            if roster.address is None:
                self.notes.append(f"This site still dials {name}. To be dialled, add --listen HOST:PORT.")
        elif "listen" not in self.values:
            raise SetupError(f"{name} dials its sites. Add --listen HOST:PORT, such as 0.0.0.0:8701.")
        else:
            self.notes.append(f"This site listens on {self.values['listen']}, for {name} to dial.")

    def _set(self, keys: tuple[str, ...], value: object) -> None:
        """None removes the key."""
        wanted = deepcopy(self.values)
        table = wanted
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        if table.get(keys[-1]) == value:
            return
        table[keys[-1]] = value
        if value is None:
            del table[keys[-1]]
        shown = json.dumps(value, ensure_ascii=False)
        edit = f"remove {_dotted(keys)}" if value is None else f"{_dotted(keys)} = {shown}"
        try:
            text = _edited(self.text, keys, value)
            is_right = tomllib.loads(text) == wanted
        except (TOMLKitError, ValueError):
            is_right = False
        if not is_right:
            raise SetupError(f"cannot edit {self.path} as it is laid out. Do this by hand first: {edit}")
        self.text, self.values = text, wanted
        self.edits.append(edit)


def _edited(text: str, keys: tuple[str, ...], value: object) -> str:
    document = tomlkit.parse(text)
    if len(keys) == 1 and keys[0] not in document:
        # tomlkit would put it below any headings that are commented out, which would capture it one day.
        above = re.search(r"(?m)^coordinator *=.*\n", text)
        place = above.end() if above else 0
        return text[:place] + tomlkit.dumps({keys[0]: value}) + text[place:]
    table: Any = document
    while len(keys) > 1 and keys[0] in table:
        table, keys = table[keys[0]], keys[1:]
    for key in reversed(keys[1:]):
        value = {key: value}
    if value is None:
        del table[keys[0]]
    else:
        table[keys[0]] = value
    return tomlkit.dumps(document)


def _dotted(keys: Sequence[str]) -> str:
    return ".".join(tomlkit.key(key).as_string() for key in keys)

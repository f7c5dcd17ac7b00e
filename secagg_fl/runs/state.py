"""What a run is and how far it has come: all that a checkpoint holds besides the weights."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]


@dataclass
class RunState:
    job: dict[str, Any]
    run: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    history: list[Record] = field(default_factory=list)
    turns: dict[str, tuple[int, int]] = field(default_factory=dict)  # by site: rounds counted, and the last

    def count(self, record: Record) -> None:
        self.history.append(record)
        for site in record["workers"]:
            self.turns[site] = (self.turns.get(site, (0, 0))[0] + 1, record["round"])


def line_of(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"

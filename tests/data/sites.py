"""Sites with files, and a stand-in for the secure sum that adds their answers as the real one does."""

import asyncio
from fractions import Fraction

import msgpack
import numpy as np

from secagg_fl.data.datasets import load
from secagg_fl.data.options import DataOptions
from secagg_fl.protocol import exact
from secagg_fl.queries.base import Query
from secagg_fl.queries.preprocessing import agree

HEADER = ["age", "dose", "ward", "outcome"]


def patients(count=40, seed=0):
    random = np.random.default_rng(seed)
    return [
        [
            int(random.integers(20, 90)),
            None if row % 7 == 3 else round(float(random.uniform(0.5, 3)), 3),
            ["Zürich", "east wing"][row % 2],
            ["ill", "well"][int(random.integers(2))],
        ]
        for row in range(count)
    ]


def as_text(rows, header=HEADER, separator=",", decimal=".", gap=""):
    cells = [[gap if c is None else str(c).replace(".", decimal) for c in row] for row in rows]
    return "".join(separator.join(row) + "\n" for row in ([header, *cells] if header else cells))


def site(folder, text, name="t.csv", **keys):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load({"train": name, "label": "outcome", **keys}, folder, "d")


def contents(splits):
    """All that a model depends on."""
    return [
        {name: (column.is_text, column.hashes().tolist()) for name, column in rows.columns.items()}
        for rows in splits
        if rows is not None
    ]


class Sum:
    def __init__(self, sites):
        self.sites, self.seen, self.logs = sites, [], [[] for _ in sites]
        self.schemas = {f"site-{n}": splits.schema() for n, splits in enumerate(sites)}

    async def __call__(self, query):
        received = Query.from_plain(msgpack.unpackb(msgpack.packb(query.to_plain()), use_list=False))
        answers = [received.answer(s, 5, log.append) for s, log in zip(self.sites, self.logs, strict=True)]
        assert all(
            list(each) == list(answers[0]) and all(map(exact.is_finite, each.values())) for each in answers
        )
        words = {name: sum(exact.encode(each[name]) for each in answers) for name in answers[0]}
        totals = {name: Fraction(exact.signed(word), 2**exact.FRACTION_BITS) for name, word in words.items()}
        self.seen.append((query, totals))
        return totals


def preprocessing_of(*sites, regression=False, private=False, warn=lambda _: None, **options):
    ask = Sum(sites)
    asked = agree(
        ask.schemas,
        DataOptions.checked(options),
        regression=regression,
        ask=None if private else ask,
        warn=warn,
    )
    return asyncio.run(asked)

"""Computes each round of a chaos run again in NumPy, from the sites that its record names."""

import numpy as np
from safetensors.numpy import load_file

from tests.faults.chaos_site import examples, noise
from tests.faults.processes import logged_rounds

SITES = "abcde"
TOLERANCE = 1e-6


def _mean(by_site):
    return np.average(list(by_site.values()), axis=0, weights=list(map(examples, by_site)))


class Plain:
    def next_model(self, model, number, sites):
        return _mean({site: model / 2 + noise("plain", site, number) for site in sites})


class Stateful:
    """It reads no member's state, so any that is lost, doubled or stale there makes a difference."""

    def __init__(self):
        self.velocity, self.memories = 0.0, dict.fromkeys(SITES, 0.0)

    def next_model(self, model, number, sites):
        for site in sites:
            self.memories[site] = self.memories[site] / 2 + noise("stateful", site, number).astype(float) / 4
        changes = {site: self.memories[site] - model / 2 - self.velocity / 4 for site in sites}
        self.velocity = self.velocity / 2 + _mean(changes)
        return model + self.velocity


JOBS = {"plain": Plain, "stateful": Stateful}


class Checker:
    """A round's result is what the sites were sent in the next, and at the end the saved model."""

    def __init__(self, job, received):
        self._job, self._received, self._method, self._model = job, received, JOBS[job](), None
        self.checked, self.largest_error = [], 0.0
        self.unrecorded = 0  # models that were sent on while their round was being saved, and were lost

    def catch_up(self, records):
        for record in records[len(self.checked) : -1]:
            self._check(record, self._take_sent(record["round"] + 1))

    def finish(self, out, rounds, kills):
        records = logged_rounds(out)
        self.catch_up(records)
        self._check(records[-1], [load_file(out / "model.safetensors")["weight"][0].astype(float)])
        assert [record["round"] for record in records] == list(range(1, rounds + 1))
        assert [record["workers"] for record in records] == self.checked, "a logged round changed"
        assert self.unrecorded <= kills, f"the {self._job} job sent models that no round gave"
        return records

    def _take_sent(self, number):
        models = []
        for file in self._received.glob(f"{number}-*"):
            models.append(np.fromfile(file, np.float32).astype(float))
            file.unlink()
        assert models, f"the {self._job} job sent no model in round {number}"
        return models

    def _check(self, record, results):
        number, sites = record["round"], record["workers"]
        (before,) = self._take_sent(1) if number == 1 else [self._model]
        expected, sizes = self._method.next_model(before, number, sites), list(map(examples, sites))
        errors = [np.abs(result - expected).max() for result in results]
        error, self._model = min(errors), results[np.argmin(errors)]
        assert error < TOLERANCE, f"round {number} of the {self._job} job is {error} from the mean of {sites}"
        assert len(set(sites)) == len(sites) >= 3, record
        assert set(sites) | set(record["dropped"]) == set(SITES), record
        assert record["examples"] == sum(sizes), record
        if self._job == "plain":
            assert abs(record["train"]["size"] - np.average(sizes, weights=sizes)) < TOLERANCE, record
        if "test" in record:
            assert abs(record["test"]["mean"] - self._model.mean()) < TOLERANCE, record
        self.checked.append(sites)
        self.largest_error = max(self.largest_error, float(error))
        self.unrecorded += len(results) - 1

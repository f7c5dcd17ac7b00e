"""An atheris target for `rebuild`, `summarise` and the interpreter. From the repository's root:

    pip install atheris
    python -m tests.fuzz.graph_target -max_total_time=600 -timeout=20 -artifact_prefix=/tmp/

The fuzzer's bytes choose a valid graph and the damage done to it, so most inputs get past the parser.
A third of them choose one allowed ATen operator and its arguments.
"""

import resource
import sys

import atheris
import torch

with atheris.instrument_imports(include=["secagg_fl.model.graph"]):
    import secagg_fl.model.graph  # noqa: F401

from tests.model.graph.mutation import (
    HUGE,
    SMALL,
    exercise,
    mutant,
    operator_call,
    reads_unwritten_memory,
    seeds,
)

MEMORY_CAP = 4 * 2**30


def one_input(data):
    choices = atheris.FuzzedDataProvider(data)

    def below(end):
        return choices.ConsumeIntInRange(0, end - 1)

    kind = below(3)
    graph, inputs = operator_call(below) if kind == 2 else mutant(below, SMALL + HUGE * 2, exported=kind == 1)
    if below(16) == 15:
        start = below(len(graph))
        graph = graph[:start] + choices.ConsumeBytes(below(8)) + graph[start + below(8) :]
    if exercise(graph, inputs) and kind == 2:
        assert not reads_unwritten_memory(graph, inputs)


if __name__ == "__main__":
    torch.set_num_threads(1)
    seeds(False), seeds(True)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    atheris.Setup([sys.argv[0], "-len_control=0", "-max_len=96", *sys.argv[1:]], one_input)
    atheris.Fuzz()

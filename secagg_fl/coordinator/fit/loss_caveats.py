"""Finds where a job's loss will run, but not mean what its author takes it to."""

import math
from collections.abc import Iterator, Sequence

from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.run import Run
from secagg_fl.model.config import output_of
from secagg_fl.model.graph import schema
from secagg_fl.model.losses import LOSSES, unequal_weights
from secagg_fl.text import listed

_RESHAPING = (
    *("squeeze", "unsqueeze", "view", "reshape", "flatten", "getitem", "contiguous", "float", "to"),
    *("permute", "transpose", "movedim", "identity"),
)
_CHANCES = ("sigmoid", "softmax", "softmax2d")
_RAW = ("linear", "conv1d", "conv2d", "conv3d", "relu")


def loss_caveats(run: Run, sites: Sequence[RemoteSite]) -> Iterator[str]:
    config = run.config
    if config.trainer and config.scorer:
        return
    is_weighted = bool(unequal_weights(config.loss_args)) and not (config.trainer or config.privacy)
    if is_weighted and run.settings.weighting == "equal":
        yield (
            'with weighting = "equal", the class `weight` acts only among each site\'s own rows, so a site '
            "with more cases counts no more. For the weighted loss of the pooled rows, remove `weighting`"
        )
    yield from _wrong_kind_of_output(run)
    if older := [site for site in sites if site.is_older_than(0, 3)]:
        yield from (
            f"{listed(site.name for site in older)} run an older secagg-fl, which {fault}. Upgrade it there"
            for fault in _faults_of_older(run, older, is_weighted)
        )


def _wrong_kind_of_output(run: Run) -> Iterator[str]:
    loss, kind = run.config.loss_name, LOSSES[run.config.loss_name].output
    if output_of(run.config) is None and not run.config.scorer and callable(run.config.loss):
        yield (
            "the loss is the only metric, since it is not known what the model's output is. For accuracy or "
            'errors, set `output` to "classes", "logit" or "value"'
        )
    for step in sorted(_last_steps(run.model.spec.graph)):
        if loss.startswith("nll") and step in (*_CHANCES, *_RAW):
            yield (
                f"the model ends in {step}, but {loss} takes log-probabilities, so the loss is wrong. End "
                'it in log_softmax, or have it give raw scores and set `loss` to "cross_entropy"'
            )
        elif kind in ("classes", "logit") and step in _CHANCES:
            other = ', or set `loss` to "binary_cross_entropy"' * (kind == "logit")
            yield (
                f"the model ends in {step}, but {loss} takes raw scores and applies its own, so the loss and "
                f"the predicted chances are wrong. Remove that step from `model`{other}"
            )


def _last_steps(encoded: bytes | None) -> set[str]:
    """The last layer or function that changes the output's values, in training and in scoring."""
    if encoded is None:
        return set()
    graph, steps = schema.decode(encoded, schema.Limits(*[2**62] * 3)), set()
    for program in graph.programs.values():
        value = program.output
        while isinstance(value, schema.Ref) and value.number >= len(program.inputs):
            node = program.nodes[value.number - len(program.inputs)]
            is_layer = node.operation == schema.CALL_LAYER
            name = graph.modules[node.target or 0].kind if is_layer else node.name
            if name.lower() not in _RESHAPING:
                steps.add(name.lower())
                break
            value = next(iter(node.args), None)
    return steps if graph.programs else {graph.modules[-1].kind.lower()}


def _faults_of_older(run: Run, older: Sequence[RemoteSite], is_weighted: bool) -> Iterator[str]:
    config, loss = run.config, LOSSES[run.config.loss_name]
    schemas = [found for site in older if site.info and (found := site.info.read_schema())]
    are_long = any(math.prod(found.label_shape or ()) > 1 for found in schemas)
    if is_weighted:
        yield "lets the class `weight` cancel within a batch, so the model and its losses are off"
    if are_long and config.augment and not config.trainer:
        yield "does not move a mask with its image under `augment`"
    if are_long and loss.output == "classes":
        yield "counts labels of -100 in the loss, and takes axis 1 for the classes wherever it fits"
    if loss.is_binary and any(found.kind in ("arrays", "other") for found in schemas):
        together = ", and scores all labels of a row as one, which flatters AUROC" * are_long
        yield f"does not check that the labels are 0 and 1{together}"

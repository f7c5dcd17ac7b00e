"""Finds the scores, or the model's own loss, in what a forward returns."""

from collections.abc import Mapping

from torch import Tensor

_SCORES = ("logits", "out", "output", "scores", "prediction")  # in a dict that a model returns


def scores_in(output: object) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if not isinstance(output, Mapping):
        raise TypeError(
            f"the model returned a {type(output).__name__}, and this loss needs one tensor, or a dict with "
            "`logits`. A `loss` of your own can take any output"
        )
    keys = [key for key, value in output.items() if isinstance(value, Tensor) and value.ndim]
    if len(found := keys if len(keys) == 1 else [key for key in _SCORES if key in keys][:1]) != 1:
        raise TypeError(
            f"the model returned the keys {keys}. Call its scores `logits`, or give your own `loss`"
        )
    scores: Tensor = output[found[0]]
    return scores


def loss_in(output: object, _labels: object = None) -> Tensor:
    """The loss that a model has worked out itself."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    loss = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(
            'with loss = "model", the model must return one number, alone, first in a tuple or under the key '
            "`loss`. A Hugging Face model needs `labels` in its batch for that"
        )
    return loss.reshape(())

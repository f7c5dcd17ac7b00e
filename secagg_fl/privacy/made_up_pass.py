"""What plain training would leave alone or advance, learnt from a forward pass on made-up inputs.

It sees no row, so acting on it costs no privacy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from secagg_fl.model.batch import Binding
from secagg_fl.model.state import copied_state, overwrite, run_on, trainable
from secagg_fl.privacy.models import NotPrivate
from secagg_fl.text import listed


class MadeUpPass:
    """With `may_branch`, as in a site's own code, other inputs may use parameters that these do not."""

    def __init__(
        self, model: nn.Module, inputs: Sequence[Tensor], binding: Binding, may_branch: bool
    ) -> None:
        self._binding = binding
        self._model, self._inputs, self._trainable = model, inputs, trainable(model)
        state = copied_state(model)
        leaves = {name: state[name].requires_grad_() for name in self._trainable}
        state |= {name: leaf.clone() for name, leaf in leaves.items()}  # forward may write to them
        ends = {state[name].grad_fn: name for name in leaves}
        versions = {name: tensor._version for name, tensor in state.items()}
        with torch.enable_grad(), _Arguments() as used:
            skipped = _skipped_rows(self._run(state), ends)
        self._unreached = [
            n for n in leaves if n not in skipped and (not may_branch or id(state[n]) in used.ids)
        ]
        self._padding = {
            name: row for name, rows in skipped.items() if len(rows) == 1 for row in rows - {None}
        }
        self._fixed = {
            n: t for n, t in (*model.named_parameters(), *model.named_buffers()) if n not in leaves
        }
        self._written = [  # perhaps with the same values, as an iteration that has converged does
            n
            for n, t in self._fixed.items()
            if _has_new_values(t, state[n]) or _is_newer(state[n], versions[n])
        ]

    def require_plain(self) -> None:
        """Where only the trainable parameters are summed, and noise goes on all of them."""
        if self._written:
            raise NotPrivate(
                f"its forward writes to {listed(self._written)}, which would stand still with noise in the "
                "sum. Remove that layer, such as spectral_norm, or remove `noise_among` and `unit`."
            )
        if self._unreached:
            raise NotPrivate(
                f"no gradient reaches {listed(self._unreached)}, which noise alone would move. "
                "Set requires_grad=False there."
            )

    def remove_needless_noise(self) -> None:
        """From a padding row, and from a parameter behind no_grad or detach, whose gradient is all noise."""
        for name, row in self._padding.items():
            if (gradient := self._trainable[name].grad) is not None:
                gradient[row] = 0
        for name in self._unreached:
            self._trainable[name].grad = None

    @contextmanager
    def advancing(self, reseed: Callable[[], None]) -> Iterator[None]:
        """Around a step. Rows run on copies, so a counter or spectral_norm's vectors would stand still."""
        written = {}
        if self._written:
            reseed()  # what the model keeps must say nothing of the draws for any row
            with suppress(Exception), torch.no_grad():
                self._run(state := copied_state(self._model))
                written = {n: state[n] for n in self._written if _has_new_values(self._fixed[n], state[n])}
        yield
        for name, values in written.items():
            overwrite(self._fixed[name], values)

    def _run(self, state: dict[str, Tensor]) -> Any:
        return run_on(
            self._model, state, *self._binding.arguments([tensor.clone() for tensor in self._inputs])
        )


class _Arguments(TorchFunctionMode):
    """Notes each tensor that another is computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(part, Tensor) for part in tree_leaves(result)):
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return result


def _has_new_values(old: Tensor, new: Tensor | None) -> bool:
    return new is not None and new.shape == old.shape and not torch.equal(old, new)


def _is_newer(tensor: Tensor | None, version: int) -> bool:
    return tensor is not None and tensor._version > version


def _skipped_rows(output: Any, ends: dict[Any, str]) -> dict[str, set[Any]]:
    """For each parameter that the gradient reaches, the row that each way there leaves out, or None."""
    rows: dict[str, set[Any]] = defaultdict(set)
    tensors = [part for part in tree_leaves(output) if isinstance(part, Tensor)]
    pending: list[tuple[Any, int | None]] = [(part.grad_fn, None) for part in tensors]
    seen = {None}
    while pending:
        node, row = pending.pop()
        if node in ends:
            rows[ends[node]].add(row)
        elif node not in seen:
            seen.add(node)
            padding = getattr(node, "_saved_padding_idx", -1)  # of an embedding, whose table comes first
            for place, (earlier, _) in enumerate(node.next_functions):
                pending.append((earlier, padding if place == 0 and 0 <= padding < 2**63 else None))
    return rows

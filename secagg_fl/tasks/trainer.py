"""A site's own trainer: the site notes what it left undone, and the coordinator is told by secure sum."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from secagg_fl.model.config import LOOP_KEYS, RARE_LOOP_KEYS, ModelConfig, settings_of
from secagg_fl.model.graph import doubtful_edits
from secagg_fl.model.state import trainable, under
from secagg_fl.protocol.contribution import Change
from secagg_fl.tasks.base import TaskContext

_UNREAD, _UNCHANGED, _EDITED = "unread/", "unchanged", "edited"


class Trainer:
    """Calls the trainer that a task names, and sees which keys of the config it reads."""

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self._read: set[str] = set()

    def run(self) -> object:
        context, read = self._context, self._read
        assert context.own_code is not None

        class Watched(ModelConfig):
            def __getattribute__(self, name: str) -> Any:
                read.update(LOOP_KEYS if name == "__dict__" else [name])
                return super().__getattribute__(name)

            def __reduce_ex__(
                self, _protocol: object
            ) -> Any:  # a copy, or a loader's process, is not watched
                return object.__new__, (ModelConfig,), vars(self)

        config = Watched(**vars(context.task.config))
        read.clear()
        task = dataclasses.replace(context.task, config=config)
        return context.own_code(context.model.module, context.tensors.train, task)

    def flags(self, update: Mapping[str, Change]) -> dict[str, int]:
        """Every site offers the same fields, so their names say nothing."""
        context = self._context
        unread = {key: key not in self._read for key in settings_of(context.task.config) if key in LOOP_KEYS}
        parameters = trainable(context.model.module).keys() & update.keys()
        is_unchanged = not any(update[name].largest for name in parameters or update)
        if is_unchanged:
            context.log.warning("the trainer left the model's weights as they were")
        if keys := [key for key in unread if unread[key]]:
            context.log.warning("the trainer did not read task.config.%s", ", ".join(keys))
        for edit in (edits := doubtful_edits(context.model.module)):
            context.log.warning("in the trainer, %s", edit)
        flags = {_UNCHANGED: int(is_unchanged), _EDITED: int(bool(edits))}
        return flags | {_UNREAD + key: int(unread[key]) for key in unread}


def caveats(words: Mapping[str, int], config: Mapping[str, Any]) -> Iterator[str]:
    """The coordinator's part. Where the flags were not summed, it cannot tell what was read."""
    if words.get(_UNCHANGED):
        yield (
            "the update was zero at one site or more, whose log says so: its `trainer` left the weights as "
            "they were. A trainer must change the model that it is given in place, and not a copy"
        )
    if words.get(_EDITED):
        yield (
            "a `trainer` sets an attribute or a mode that the model's forward cannot see, since it was sent "
            "as data. The site's log names it. With `site_model`, a trainer gets the model's own class"
        )
    for key, sites in under(_UNREAD, words).items():
        if sites:
            rates = ", and so no `lr_decay`, `lr_schedule` or `warmup_lr`" * (key == "optimizer_args")
            yield (
                f"`{key}` has no effect at one site or more: its `trainer` never reads "
                f"task.config.{key}{rates}. Apply it there, or remove the key"
            )
    if _UNCHANGED not in words:
        yield from unconfirmed(config)


def unconfirmed(config: Mapping[str, Any]) -> Iterator[str]:
    """For where no trainer can be watched. It names only the keys that a trainer seldom applies."""
    for key in RARE_LOOP_KEYS:
        if config.get("trainer") and key in config:
            yield f"`{key}` has no effect unless the sites' `trainer` applies task.config.{key} itself"

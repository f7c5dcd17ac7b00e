"""A long part that every task's body repeats crosses a link once. The task's digest still covers it."""

from secagg_fl.transport.messages import RunTask, Unreadable


class RepeatedPart:
    """Each end of a link has one, and passes all tasks through it in the order of their sending."""

    def __init__(self) -> None:
        self._kept = b""

    def take_out(self, task: RunTask) -> RunTask:
        if task.keep is None:
            return task
        (start, end), body = task.keep, task.body
        if body[start:end] != self._kept:
            self._kept = body[start:end]
            return task
        return task.model_copy(update={"body": body[:start] + body[end:], "keep": None, "kept_at": start})

    def put_back(self, task: RunTask) -> RunTask:
        if task.kept_at is None:
            self._kept = task.body[slice(*task.keep)] if task.keep else self._kept
            return task
        if not self._kept:
            raise Unreadable("a task that lacks a part which was never sent")
        body = task.body[: task.kept_at] + self._kept + task.body[task.kept_at :]
        return task.model_copy(update={"body": body, "kept_at": None})

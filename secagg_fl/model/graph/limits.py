"""How large a received graph may be, and the errors for one that a site will not build."""

from dataclasses import dataclass


class GraphError(Exception):
    """A graph that is malformed, or that names something not allowed."""


class GraphTooLarge(GraphError):
    """A graph past one of the `Limits`. `limit` is the name of that field."""

    def __init__(self, limit: str, allowed: int) -> None:
        super().__init__(limit, allowed)
        self.limit = limit
        self.allowed = allowed

    def __str__(self) -> str:
        return f"the model is larger than {self.limit} = {self.allowed:,} allows"


@dataclass(frozen=True)
class Limits:
    max_nodes: int = 100_000  # modules, tensors and the operations of both modes, together
    max_parameters: int = 2_000_000_000  # values in all tensors, buffers and constants included
    max_nesting: int = 32  # of modules in modules, and of lists in lists

    def check(self, limit: str, amount: int) -> None:
        allowed: int = getattr(self, limit)
        if amount > allowed:
            raise GraphTooLarge(limit, allowed)


DEFAULT_LIMITS = Limits()


def require(condition: object, problem: str) -> None:
    if not condition:
        raise GraphError(problem)


def quoted(received: object) -> str:
    """Received text, made short and inert for a message."""
    return ascii(received[:80]) if isinstance(received, str) else f"a {type(received).__name__}"

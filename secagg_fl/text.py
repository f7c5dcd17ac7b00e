"""Text from files and other members, made safe to show."""

from collections.abc import Iterable, Mapping


def printable(text: str, limit: int = 2000) -> str:
    """One line with no control characters, so that it cannot drive a terminal or forge a log line."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown if len(text) <= limit else f"{shown}..."


def listed(names: Iterable[str], most: int = 12) -> str:
    items = list(names)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more if items else "none"


def by_reason(reasons: Mapping[str, object]) -> str:
    """Indented lines to end a message with: each reason once, after all the names that have it."""
    names: dict[str, list[str]] = {}
    for name, reason in sorted(reasons.items()):
        names.setdefault(str(reason), []).append(name)
    return "".join(f"\n  {', '.join(those)}: {reason}" for reason, those in names.items())


def os_reason(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__

"""Text and tables for a person, in which nothing from another member can drive a terminal."""

from collections.abc import Iterator, Sequence

import click

from secagg_fl.text import printable


def say(*lines: str, err: bool = False) -> None:
    for line in "\n".join(lines).split("\n"):
        click.echo(printable(line, 20_000), err=err)


def counted(number: float, noun: str) -> str:
    return f"{number:.0f} {noun}{'s' * (number != 1)}"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is the heading."""
    for line in table_lines(rows):
        click.echo(line)


def table_lines(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(str(cell), 200) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()

"""Turns an error into one message and the documented exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from secagg_fl.errors import Error, SetupError
from secagg_fl.text import printable


@contextmanager
def reporting_errors() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a site's own prints are part of its log
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        yield
    except Error as error:
        click.echo("\n".join(printable(line, 20_000) for line in f"error: {error}".split("\n")), err=True)
        sys.exit(2 if isinstance(error, SetupError) else 1)

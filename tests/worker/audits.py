"""Runs the audit command."""

import json

from click.testing import CliRunner

from secagg_fl.cli import main


def audit(*arguments):
    return CliRunner().invoke(main, ["audit", *map(str, arguments)], catch_exceptions=False)


def account(*arguments):
    result = audit(*arguments, "--json")
    assert result.exit_code != 2, result.output
    found = json.loads(result.stdout)
    assert result.exit_code == bool(found["flags"])
    return found


def text(*arguments):
    return " ".join(audit(*arguments).output.split())


def left(job, start):
    """The one part of a job that has a thing beginning so, with `what` narrowed to that."""
    (found,) = (
        part | {"what": what} for part in job["released"] for what in part["what"] if what.startswith(start)
    )
    return found

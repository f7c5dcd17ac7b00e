"""The study command: its findings as tables, or as JSON."""

import json
from contextlib import aclosing
from pathlib import Path

import click

from secagg_fl.cli.output import print_table, say
from secagg_fl.coordinator.server import NetworkServer
from secagg_fl.coordinator.study.run import require_success, run_study
from secagg_fl.coordinator.study.settings import read_study
from secagg_fl.studies.folder import PAGE
from secagg_fl.studies.tables import tables_of
from secagg_fl.text import printable


async def show_study(file: Path, as_json: bool) -> None:
    keys = read_study(file)
    async with aclosing(NetworkServer(file.parent, keys)) as server:
        await server.open()
        report = await run_study(server, keys)
    if as_json:
        click.echo(json.dumps(report.findings))
    else:
        for analysis, found in report.done():
            say(f"{analysis.name}: {printable(analysis.describe(), 300)}", "")
            for table in tables_of(analysis, found):
                print_table(table.rows)
                say(*filter(None, [printable(table.note)]), "")
        say(f"Report: {Path(keys.out or '') / PAGE}")
    require_success(report.findings)

"""The approve command: the models and studies that wait at a site."""

from pathlib import Path

import click

from secagg_fl.text import printable
from secagg_fl.transport.identity import read_key
from secagg_fl.worker.approvals import SHORT_ID, Approvals


def approve_or_list_models(folder: Path, model_id: str | None) -> None:
    read_key(folder)  # says so if this is not a member's folder
    approvals = Approvals(folder)
    if model_id is not None:
        path = approvals.approve(model_id)
        click.echo(f"Approved {path.stem[:SHORT_ID]}. To withdraw that, delete {path}.")
        return
    for path in approvals.approved():
        click.echo(f"approved  {path.stem[:SHORT_ID]}  {path}")
    for path in approvals.pending():
        click.echo(f"waiting   {path.stem[:SHORT_ID]}")
        for line in path.read_text(encoding="utf-8", errors="replace").split("\n")[1:]:
            click.echo(f"    {printable(line, 2 * len(line))}".rstrip())
        click.echo(f"Approve it with: secagg-fl approve {folder} {path.stem[:SHORT_ID]}\n")
    if not approvals.pending():
        click.echo("No model or study waits for approval.")

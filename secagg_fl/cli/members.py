"""The commands that look after a member's folder: init, trust and approve."""

from collections.abc import Sequence
from pathlib import Path

import click

from secagg_fl.starter.folder import init
from secagg_fl.text import printable
from secagg_fl.transport.identity import KEY_FILE, read_key, read_member
from secagg_fl.transport.trust import TrustFolder
from secagg_fl.worker.approvals import SHORT_ID, Approvals


def make_member(folder: Path, name: str | None) -> None:
    existed = (folder / KEY_FILE).exists()
    member, trust = init(folder, name), TrustFolder(folder)
    click.echo(f"name         {member.name}\nfingerprint  {member.fingerprint}\n")
    if existed:
        click.echo("The key is unchanged. After a change of name, the others need the new certificate.")
    click.echo(f"Send {trust.file_of(trust.identity().member)} to every other member.")
    click.echo(f"Add each of theirs with: secagg-fl trust {folder} FILE.crt")


def add_or_list_trusted(folder: Path, certificates: Sequence[Path]) -> None:
    trust = TrustFolder(folder)
    own = trust.identity().member
    added = [read_member(path) for path in certificates]
    for member in added:
        trust.add(member)
    members = added or list(trust().values())
    width = max(len(member.name) for member in members)
    for member in members:
        remark = "  (this member)" if member == own else "  (now trusted)" if added else ""
        click.echo(f"{member.name:<{width}}  {member.fingerprint}{remark}")
    if added:
        click.echo("Compare each fingerprint with its owner's by another channel, such as a phone call.")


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
            click.echo(f"    {printable(line, 10_000)}".rstrip())
        click.echo(f"Approve it with: secagg-fl approve {folder} {path.stem[:SHORT_ID]}\n")
    if not approvals.pending():
        click.echo("No model waits for approval.")

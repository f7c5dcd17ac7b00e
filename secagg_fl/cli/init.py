"""The init command: a new member, and what to do next."""

from pathlib import Path

import click

from secagg_fl.starter import init
from secagg_fl.transport.identity import KEY_FILE
from secagg_fl.transport.trust import TrustFolder


def make_member(folder: Path, name: str | None) -> None:
    existed = (folder / KEY_FILE).exists()
    member, trust = init(folder, name), TrustFolder(folder)
    click.echo(f"name         {member.name}\nfingerprint  {member.fingerprint}\n")
    if existed:
        click.echo("The key is unchanged. After a change of name, the others need the new certificate.")
    click.echo(f"A site sends {trust.file_of(trust.identity().member)} to the coordinator.")
    click.echo(f"  With the roster that comes back: secagg-fl join {folder} roster.txt")
    click.echo("A coordinator collects those files.")
    click.echo(f"  Then: secagg-fl roster {folder} FILE.crt... --address HOST:PORT")

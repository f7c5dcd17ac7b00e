"""The audit command: what left a site, in words."""

import json
import re
import shutil
import sqlite3
import textwrap
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.text import printable
from secagg_fl.worker.audit_report import page, words
from secagg_fl.worker.audit_report.account import read_account
from secagg_fl.worker.audit_report.lines import find_files


def show_audit(
    paths: Sequence[Path], since: datetime | None, noted: Sequence[str], html: Path | None, as_json: bool
) -> bool:
    """Returns whether nothing is flagged."""
    noted = [text.strip().lower() for text in noted]
    if wrong := [text for text in noted if not re.fullmatch("[0-9a-f]{32}", text)]:
        raise SetupError(f"--hash {wrong[0]!r} is not a hash. Give all 32 characters of a last hash.")
    if html and html.suffix.lower() not in (".html", ".htm"):  # so that it cannot replace the log, or a key
        raise SetupError(f"--html {html} should end in .html.")
    files = find_files(paths)
    try:
        account = read_account(files, since and since.replace(tzinfo=UTC), noted)
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot write a temporary file: {error}. Make room, or set TMPDIR.") from None
    if html:
        with explaining_os_errors(f"cannot write {html}"), replacing(html) as partial:
            partial.write_text(page.render(account, files[-1].path.resolve().parent.name), encoding="utf-8")
    if as_json:
        click.echo(json.dumps(account, indent=2))
    else:
        width = shutil.get_terminal_size((110, 0)).columns
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        for depth, text in _lines(account):
            wrapper.initial_indent, wrapper.subsequent_indent = "  " * depth, "  " * (depth + 2)
            click.echo(wrapper.fill(printable(text, len(text))))
    return not account["flags"]


def _lines(account: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """Each with its depth."""
    yield from ((0, f"FLAG: {flag}") for flag in account["flags"])
    since = f" From {account['since']}." if account["since"] else ""
    yield 0, f"{len(account['flags']) or 'Nothing is'} flagged.{since} All times are UTC."
    for job in account["jobs"]:
        yield 0, ""
        dataset = f", on the dataset {job['dataset']}" if job["dataset"] else ""
        yield 0, f"{job['title']} for {job['coordinator']}{dataset}, {job['when']}"
        yield from ((1, line) for line in job["selection"])
        for part in job["released"]:
            yield 1, f"{part['how']}:"
            yield from ((2, f"- {what}") for what in part["what"])
            yield 2, f"Sites: {'; '.join(part['sites'])}"
            yield 2, f"Approval: {part['approval']}"
        yield from [] if job["released"] else [(1, "Nothing was summed or disclosed.")]
        yield from ((1, f"Answered {answer}") for answer in job["answers"])
        yield from ((1, f"This site refused, since {why}") for why in job["refusals"])
    yield from [] if account["jobs"] else [(0, ""), (0, "Nothing was asked of this site.")]
    yield from [(0, ""), (0, "At the site")] if account["events"] else []
    yield from ((1, f"{event['when']}  {event['what']}") for event in account["events"])
    yield from [(0, ""), (0, "The log")]
    yield from ((1, f"Note: {note}") for note in account["notes"])
    for file in account["files"]:
        lines = words.times(file["lines"], "line")
        yield 1, f"{file['name']}: {lines}. Chain: {file['chain']}. Last hash: {file['last_hash']}"
    yield 1, words.LIMIT

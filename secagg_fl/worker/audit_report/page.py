"""The account of an audit log as one page, with no script and nothing to fetch."""

from datetime import UTC, datetime
from typing import Any

import jinja2

from secagg_fl.text import printable
from secagg_fl.version import __version__
from secagg_fl.worker.audit_report import words


def render(account: dict[str, Any], site: str) -> str:
    # By their paths, since importing runs.report would load torch.
    folders = ("worker/audit_report", "runs/report/templates")
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader("secagg_fl", folder) for folder in folders]),
        autoescape=True,
        finalize=lambda value: printable(value, len(value)) if isinstance(value, str) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made = words.when(datetime.now(UTC))
    return environment.get_template("audit.html").render(
        account, site=site, made=made, version=__version__, limit=words.LIMIT
    )

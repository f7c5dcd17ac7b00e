"""Fits a coordinator's job.toml to its roster."""

import re
from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.settings import read_toml
from secagg_fl.starter import save_settings, starter_text
from secagg_fl.transport.address import Address


def listen_in_job_file(path: Path, dialled: Address | None) -> list[str]:
    """Changes only an untouched starter file. Returns what to tell the operator."""
    if dialled is None:
        return [f"List the sites' addresses as `workers` in {path}. Each site joins with --listen."]
    everywhere = "::" if ":" in dialled.host else "0.0.0.0"
    line = f'listen = "{dialled if dialled.is_loopback else Address(everywhere, dialled.port)}"'
    try:
        text, listen = read_text(path), read_toml(path).get("listen")
    except SetupError:  # `run` will say what is wrong with it
        text, listen = "", None
    if text == starter_text("job.toml"):
        text = re.sub(r"(?m)^# listen = .*", f"{line}    # the sites dial in, at the roster's address", text)
        save_settings(path, re.sub(r"(?m)^workers = ", "# workers = ", text))
        return [f"{path} now has {line}."]
    if str(listen).endswith(f":{dialled.port}"):
        return []
    return [f"Unless that port is forwarded, {path} needs: {line}"]

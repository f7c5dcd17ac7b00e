"""A site's log. It is the only place for exception text and for this site's own figures."""

import logging
import sys

from secagg_fl.text import printable


class _Inert(logging.Filter):
    """Names from other members cannot add lines or drive the terminal."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(record.getMessage(), 10_000), None
        return True


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        site = record.name.partition("secagg_fl.site.")[2] or record.name
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        lines = [f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {site}: {level}{record.getMessage()}"]
        if record.exc_info:
            lines += [f"    {printable(line)}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(lines)


class _Stdout(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stdout.write(self.format(record) + "\n")
            sys.stdout.flush()
        except (OSError, ValueError):
            pass  # a closed or full log must not stop the training


def site_log(name: str) -> logging.Logger:
    """Goes to stdout, unless the program has set up logging itself."""
    package = logging.getLogger("secagg_fl")
    if not package.hasHandlers():
        log_to_stdout()
    log = logging.getLogger(f"secagg_fl.site.{name}")
    log.filters = [_Inert()]
    return log


def log_to_stdout() -> None:
    package, handler = logging.getLogger("secagg_fl"), _Stdout()
    handler.setFormatter(_Lines())
    package.addHandler(handler)
    package.propagate = False
    if package.level == logging.NOTSET:
        package.setLevel(logging.INFO)

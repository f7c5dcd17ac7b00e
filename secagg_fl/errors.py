"""The errors that users see. Each message names the cause and the fix."""


class Error(Exception):
    """The base of every error that secagg-fl raises on purpose."""


class SetupError(Error, ValueError):
    """A mistake in a file, a flag or an argument. Commands exit with status 2."""


class JobError(Error, RuntimeError):
    """A job that could not be finished. Commands exit with status 1."""

"""The rows of an SQL query. Only the keys of whoever runs this process reach the database."""

import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import ROWS_AT_ONCE, TableReader, register, stored_cells, typed_sheet
from secagg_fl.data.tables.columns import Array
from secagg_fl.data.tables.header import Sheet
from secagg_fl.errors import SetupError
from secagg_fl.extras import require_extra
from secagg_fl.limits import require_memory
from secagg_fl.text import printable

QUERY = Path("the query")  # stands where a message would name a file
_SECONDS = 600.0

_Result = tuple[list[str], list[list[Array]]]  # the columns' names, and their cells in batches


@register
class DatabaseReader(TableReader):
    """Runs `query` once, in a transaction that is never committed."""

    suffixes, own_keys = (), ("url", "query", "password_env", "query_timeout")

    def __init__(self, base: Path = Path()) -> None:
        self._base = base  # an SQLite file is named from here

    def check(self, path: Path) -> None:
        require_extra("database", "`url`")

    @contextmanager
    def sheets(self, path: Path, keys: TableKeys) -> Iterator[list[Sheet]]:
        password = os.environ.get(keys.password_env) if keys.password_env else None
        if keys.password_env and not password:  # not shown: it may be the password itself, by mistake
            raise SetupError("the environment variable that `password_env` names is not set. Set it.")
        try:
            url = self._url(keys.url or "", password)
            names, batches = _within(keys.query_timeout or _SECONDS, url, keys.query or "")
        except ImportError as error:
            raise SetupError(f"`url` needs the driver {error.name}. Install it with pip.") from None
        except (SetupError, MemoryError):
            raise
        except Exception as error:  # each driver has errors of its own
            reason = str(getattr(error, "orig", error))
            reason = " ".join((reason.replace(password, "***") if password else reason).split())
            raise SetupError(
                f"cannot read from the database: {printable(reason, 400)}. Check `url`, `password_env` and "
                "`query`."
            ) from None
        yield [typed_sheet(url.get_backend_name(), names, lambda: iter(batches))]

    def _url(self, given: str, password: str | None) -> Any:
        from sqlalchemy import make_url

        url = make_url(re.sub("^postgres(ql)?://", "postgresql+psycopg://", given))  # the extra's driver
        if url.get_backend_name() != "sqlite":
            return url.set(password=password)
        if not (file := self._base / Path(url.database or "").expanduser()).is_file():  # SQLite would make it
            raise SetupError(f"{file} does not exist. Check the path in `url`.")
        return url.set(database=file.absolute().as_uri(), query={"mode": "ro", "uri": "true"})


def _within(seconds: float, url: Any, query: str) -> _Result:
    """In a thread, since drivers share no setting for a deadline."""
    from sqlalchemy import NullPool, create_engine

    engine, result, opened = create_engine(url, poolclass=NullPool), Future[_Result](), list[Any]()

    def run() -> None:
        try:
            with engine.connect() as connection:
                opened.append(connection.connection.driver_connection)
                # Without parameters, a % or a : in the query is only text.
                connection.execution_options(no_parameters=True, postgresql_readonly=True)
                rows = connection.exec_driver_sql(query)
                batches = []
                for batch in rows.partitions(ROWS_AT_ONCE):
                    batches.append([*map(stored_cells, zip(*batch, strict=True))])
                    require_memory(QUERY, 8 * len(batches) * len(batch) * len(batch[0]))  # once parsed
            result.set_result((list(rows.keys()), batches))
        except Exception as error:
            result.set_exception(error)

    def cancel() -> None:
        with suppress(Exception):  # there may be no link yet, or no way to cancel
            (getattr(opened[0], "cancel", None) or opened[0].interrupt)()

    threading.Thread(target=run, daemon=True).start()
    if wait([result], seconds).done:
        return result.result()
    (cancelling := threading.Thread(target=cancel, daemon=True)).start()
    cancelling.join(2)
    raise SetupError(
        f"the database did not answer within {seconds:g} seconds. Check `url`, or raise `query_timeout`."
    )

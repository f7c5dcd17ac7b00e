"""A dataset from a query: on SQLite, and on a PostgreSQL server that the test starts on loopback."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import time
import traceback
from contextlib import closing
from pathlib import Path

import pytest

import secagg_fl as fl
from secagg_fl.data.datasets import load
from secagg_fl.settings import read_toml
from tests.data.samples import config, patients, saved, three_tables
from tests.data.sites import contents

sqlalchemy = pytest.importorskip("sqlalchemy")

TABLE, PASSWORD = patients(0), "p@ss:w/rd%41 ü"


def in_sqlite(table, file):
    with closing(sqlite3.connect(file)) as connection:
        table.to_sql("patients", connection, index=False)
    return {"url": f"sqlite:///{file}", "query": "SELECT * FROM patients"}


def read(folder, **keys):
    return load({"label": "outcome", "test_fraction": 0.25, **keys}, folder, "d")


def refusal(folder, **keys):
    """All that a log could show."""
    with pytest.raises(fl.SetupError) as raised:
        read(folder, **keys)
    return "".join(traceback.format_exception(raised.value))


@pytest.fixture
def clean(tmp_path):
    return contents(read(tmp_path, **saved(TABLE, tmp_path / "t.csv")))


def test_a_query_of_several_lines_in_worker_toml(tmp_path, clean):
    (folder := tmp_path / "50% of #1").mkdir()
    in_sqlite(TABLE, folder / "t.db")
    query = "SELECT * FROM patients\nWHERE ward NOT LIKE '%:x?%'"
    (folder / "worker.toml").write_text(f'url = "sqlite:///t.db"\nquery = """\n{query}\n"""\n')
    splits = read(folder, **read_toml(folder / "worker.toml"))
    assert contents(splits) == clean and splits.faults() == []


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"query": "SELECT * FROM people"}, "no such table: people"),
        ({"query": "DROP TABLE patients"}, "readonly"),
        ({"query": "SELECT rowid AS id, * FROM patients"}, "`id` looks like an identifier"),
        ({"query": "SELECT age, * FROM patients"}, "`age` twice"),
        ({"query": "SELECT * FROM patients UNION ALL SELECT '<5', 1, 'east', 'ill'"}, "row 61: `age` holds"),
        ({"query": None}, "needs both `url` and `query`"),
        ({"train": "t.csv"}, "only one"),
        ({"url": "sqlite:///gone.db"}, "gone.db does not exist"),
        ({"url": "no address"}, "Could not parse"),
        ({"url": "nosuch://127.0.0.1/x"}, "nosuch"),
        ({"password_env": "NOT_SET_ANYWHERE"}, "`password_env` names is not set"),
    ],
)
def test_mistakes(tmp_path, keys, cause):
    assert cause in refusal(tmp_path, **in_sqlite(TABLE, tmp_path / "t.db") | keys)
    assert [file.name for file in tmp_path.iterdir()] == ["t.db"]


@pytest.mark.parametrize(
    "end", ["me@ward:{}@127.0.0.1/x", "me@127.0.0.1/x?password={}", "/?odbc_connect=PWD%3D{}"]
)
def test_a_password_in_the_url_is_refused_and_not_shown(tmp_path, end):
    keys = {"url": "postgresql://" + end.format(secret := "hunter2"), "query": "SELECT 1"}
    shown = refusal(tmp_path, **keys)
    assert "`password_env`" in shown and secret not in shown


def test_a_query_that_never_ends_and_a_server_that_never_answers(tmp_path):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    keys = in_sqlite(TABLE, tmp_path / "t.db") | {"query": endless, "query_timeout": 0.2}
    assert "did not answer within 0.2 seconds" in refusal(tmp_path, **keys)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        keys["url"] = f"postgresql://me@127.0.0.1:{mute.getsockname()[1]}/x"
        assert "did not answer within 0.2 seconds" in refusal(tmp_path, **keys)


@pytest.fixture(scope="module")
def postgres():
    """The keys of a dataset there, and an engine. The server refuses to run as root."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        pytest.skip("needs PostgreSQL")
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD, "utf-8")
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(found).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, timeout=90, stdout=subprocess.DEVNULL)

        run(
            "initdb",
            "-U",
            "site",
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--no-locale",
            "-N",
        )
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")
        try:
            url = sqlalchemy.URL.create("postgresql+psycopg", "site", PASSWORD, "127.0.0.1", port, "postgres")
            engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
            TABLE.to_sql("patients", engine, index_label="id", dtype={"dose": sqlalchemy.Numeric(6, 3)})
            query = "SELECT age, dose, ward, outcome FROM patients WHERE ward NOT LIKE '%:x%' ORDER BY id"
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("SITE_PASSWORD", PASSWORD)
                address = f"postgresql://site@127.0.0.1:{port}/postgres"
                yield {"url": address, "query": query, "password_env": "SITE_PASSWORD"}, engine
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.mark.slow
def test_postgres_gives_the_rows_of_the_csv_file_in_each_of_its_types(tmp_path, postgres, clean):
    keys, _ = postgres
    assert contents(read(tmp_path, **keys)) == clean
    query = keys["query"].replace("age, dose", "age::smallint, dose::real")
    assert contents(read(tmp_path, **keys | {"query": query})) == clean
    query = "SELECT date '1970-01-03' a, timestamptz '1970-01-02 13:00+01' b, true c, 1 outcome"
    columns = read(tmp_path, **keys | {"query": query}, dates=["a", "b"], test_fraction=0).train.columns
    assert [columns[name].cell(0) for name in "abc"] == ["2", "1.5", "True"]


@pytest.mark.slow
def test_postgres_is_not_written_to_and_a_late_query_is_cancelled(tmp_path, postgres):
    keys, engine = postgres
    assert "read-only" in refusal(tmp_path, **keys | {"query": "DELETE FROM patients RETURNING *"})
    assert "did not answer" in refusal(tmp_path, **keys | {"query": "SELECT pg_sleep(99)"}, query_timeout=2)
    running = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    deadline = time.monotonic() + 20
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        while connection.exec_driver_sql(running).scalar():
            assert time.monotonic() < deadline


@pytest.mark.slow
async def test_the_password_is_in_no_log_file_or_error(federation, tmp_path, postgres, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    keys, _ = postgres
    await federation.start(three_tables(tmp_path) | {"a": {**keys, "label": "outcome"}})
    result = await federation.fit(config(), rounds=1, out=tmp_path / "run")
    assert len(result.history[-1]["workers"]) == 3
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert PASSWORD[:9].encode() not in written and PASSWORD[:9] not in caplog.text

    echo = {"query": f"SELECT '{PASSWORD}'::int"}
    shown = refusal(tmp_path, **keys | echo)
    assert '"***"' in shown and PASSWORD not in shown
    monkeypatch.setenv("SITE_PASSWORD", wrong := "not-the-one")
    shown = refusal(tmp_path, **keys)
    assert "password authentication failed" in shown and wrong not in shown

"""Faults that only Windows has, shown by their causes."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import secagg_fl as fl
from secagg_fl import starter
from secagg_fl.transport.identity import KEY_FILE, read_key

WATCHING = """
import asyncio, os, stat
from secagg_fl.exits import run_until_stopped, stop_when_stdin_closes

async def main():
    stop_when_stdin_closes()
    print("is a pipe:", stat.S_ISFIFO(os.fstat(0).st_mode), flush=True)
    await asyncio.sleep(100)

run_until_stopped(main, "stopped", 3)
"""


def test_the_pipe_that_a_thread_waits_on_is_no_longer_stdin():
    """There, numpy's import would wait behind that thread."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WATCHING], text=True, **pipes) as process:
        assert process.stdout.readline() == "is a pipe: False\n"
        assert process.poll() is None
        assert process.communicate(timeout=60) == ("", "stopped\n")
    assert process.returncode == 3


@pytest.fixture
def icacls(monkeypatch):
    """Notes its arguments and the file's size, and fails if it is told to."""
    program = SimpleNamespace(calls=[], status=0)

    def run(command, *, check, **_):
        program.calls.append((command, os.stat(command[1]).st_size))  # noqa: PTH116
        if check and program.status:
            raise subprocess.CalledProcessError(program.status, command)

    monkeypatch.setattr(starter, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(subprocess, "run", run)
    return program


def test_other_users_lose_their_rights_before_the_key_is_written(tmp_path, icacls):
    member = fl.init(tmp_path / "a")
    (((program, file, *rights), size),) = icacls.calls
    assert program.endswith("icacls.exe") and (file, size) == (str(tmp_path / "a" / KEY_FILE), 0)
    assert rights == ["/inheritance:r", "/grant:r", "*S-1-3-4:F", "*S-1-5-18:F", "*S-1-5-32-544:F"]
    assert read_key(tmp_path / "a").public_key().public_bytes_raw() == member.key


def test_no_key_is_made_where_others_could_read_it(tmp_path, icacls):
    icacls.status = 5
    with pytest.raises(
        fl.SetupError, match=r"other users from reading identity\.key\. Choose another folder"
    ):
        fl.init(tmp_path / "a")
    assert not (tmp_path / "a" / KEY_FILE).exists()

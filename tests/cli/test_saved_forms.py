"""Files as Windows and spreadsheets save them mean the same."""

import pytest

from secagg_fl.settings import read_toml
from secagg_fl.transport.address import read_addresses

ADDRESSES = ["127.0.0.1:8701", "localhost:8702", "[::1]:8703"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_toml(tmp_path, encoding, newline):
    text = "dataset = \"Zürich\"  # née\n[datasets.d]\ntrain = 'C:\\data\\train.npz'\n"
    (tmp_path / "file.toml").write_text(text, encoding, newline=newline)
    expected = {"dataset": "Zürich", "datasets": {"d": {"train": "C:\\data\\train.npz"}}}
    assert read_toml(tmp_path / "file.toml") == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "form",
    [
        "{}\r\n{}\r\n{}",
        "address,name\r\n{},Zürich\r\n{},b\r\n{},c\r\n,\r\n",
        "sep=;\r\nOur sites;\r\n\r\nAdresse;Name\r\n{};a, b\r\n{};c\r\n{};d\r\n",
        '"host:port"\t"name"\n"{}"\t"a"\n"{}"\t"b"\n"{}"\t"c"\n',
        "# today's sites\n {} , a\n\n{}\n#127.0.0.1:9\n{}  # new\n",
        'address,note\n{},"two\nlines"\n{},b\n{},c\n',
        "Exported at 09:30\naddress\n{}\n{}\n{}\n",
    ],
)
def test_csv(tmp_path, encoding, form):
    (tmp_path / "workers.csv").write_bytes(form.format(*ADDRESSES).encode(encoding))
    assert read_addresses(tmp_path / "workers.csv") == ADDRESSES

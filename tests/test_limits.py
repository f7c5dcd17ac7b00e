"""Files that are too large are refused in one line, in a process that could not afford to read them."""

import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import psutil
import pytest
from PIL import Image

import secagg_fl as fl
from secagg_fl import limits
from secagg_fl.data.datasets import load
from secagg_fl.settings import read_toml
from tests.cli.sites import Sites
from tests.data.samples import config, images, three_tables

MIB, GIB = 2**20, 2**30
capped = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")

# Each command runs in a fork, so that torch is imported once. It may take so much memory and CPU time more.
CAPPED = """
import json, os, resource, sys, traceback
import psutil
from secagg_fl.cli import main

for module in sys.argv[3:]:
    __import__(module)
for number, command in enumerate(json.load(sys.stdin)):
    if not os.fork():
        for stream in (1, 2):
            os.dup2(os.open(f"{number}.{stream}", os.O_WRONLY | os.O_CREAT), stream)
        cap = psutil.Process().memory_info().data + int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[2]),) * 2)
        main(command)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
HEAVY = ("secagg_fl.cli.check", "secagg_fl.cli.predict", "torch._dynamo", "pandas")


def under_caps(folder, commands, modules, memory=400 * MIB, seconds=30):
    """Each command's status, stdout and stderr."""
    program = [sys.executable, "-c", CAPPED, str(memory), str(seconds), *modules]
    given = json.dumps([[*map(str, command)] for command in commands])
    done = subprocess.run(program, input=given, cwd=folder, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    return [
        (int(status), *((folder / f"{number}.{stream}").read_text() for stream in (1, 2)))
        for number, status in enumerate(done.stdout.split())
    ]


def written(file, data):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data.encode() if isinstance(data, str) else data)
    return file


def sparse(file, size=2**40, start=b""):
    with written(file, start).open("r+b") as stream:
        stream.truncate(size)
    return file


def packed(file, start, piece, times):
    return written(file, gzip.compress(start) + gzip.compress(piece) * times)


def site(file, **keys):
    """The command that checks a site with this dataset."""
    fl.init(folder := file.with_name(f"site-{file.name}"), "a")
    keys |= {"train": str(file)}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    written(folder / "trust/hub.crt", fl.init(file.with_name("hub")).certificate)
    written(folder / "worker.toml", f'coordinator = "hub"\nlisten = "127.0.0.1:0"\n[datasets.d]\n{lines}')
    return ["check", folder / "worker.toml"]


def png(file, width, height):
    """Black, and as small as such a file can be."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes((1 + (width + 7) // 8) * height))
    return written(file, b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND"))))


def with_part(file, name, pieces, others=None):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for other, data in (others or {}).items():
            archive.writestr(other, data)
        with archive.open(name, "w", force_zip64=True) as part:
            part.writelines(pieces)
    return file


def workbook(file, rows):
    (book := openpyxl.Workbook()).active.append(["x", "y"])
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    before, end, after = parts.pop(name := "xl/worksheets/sheet1.xml").partition(b"</sheetData>")
    return with_part(file, name, [before, *rows, end, after], parts)


def npy_header(*shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def settings_files(folder):
    deep = "nests tables or lists more than 150 deep"
    yield ["run", written(folder / "lists.toml", f"a = {'[' * 2000}{']' * 2000}")], deep
    yield ["worker", written(folder / "tables.toml", f"a = {'{a = ' * 2000}1{'}' * 2000}")], deep
    yield ["study", written(folder / "heading.toml", f"[{'a.' * 2000}a]")], deep
    yield ["simulate", written(folder / "key.toml", "'a' . " * 500_000 + "a = 1")], deep
    yield ["run", written(folder / "both.toml", f"[{'a.' * 99}a]\n{'a.' * 99}a = 1")], deep
    yield ["run", written(folder / "number.toml", f"rounds = {'9' * 5000}")], "thousands of digits"
    yield ["check", sparse(folder / "huge.toml")], "huge.toml is larger than 16 MiB"
    yield ["run", "/dev/zero"], "is larger than 16 MiB"
    fl.init(folder / "a"), fl.init(folder / "b")
    yield ["trust", folder / "a", sparse(folder / "huge.crt")], "huge.crt is larger than 16 MiB"
    yield ["init", sparse(folder / "b/identity.key").parent], "identity.key is"


def tables(folder):
    import pandas as pd
    import pyarrow as pa
    import pyreadstat
    from pyarrow import parquet

    def table(file):
        return site(file, label="y")

    fl.init(folder / "hub")
    sparse(folder / "hub/workers.csv")
    job = 'workers = "workers.csv"\ndataset = "d"\nrounds = 1\n[config]\nmodel = "linear"'
    yield ["run", written(folder / "hub/job.toml", job)], "workers.csv is larger than 16 MiB"
    yield table(written(folder / "line.csv", "1," * 20_000_000)), "has a line of over 16 MiB"
    yield table(written(folder / "wide.csv", "1," * 4_000_000)), "has over 50000 cells"
    yield table(sparse(folder / "huge.csv", start=b"x,y\n")), "it needs at least 2,048.00 GiB"
    yield table(packed(folder / "line.csv.gz", b"", bytes(16 * MIB), 1000)), "has a line of over 16 MiB"
    yield table(packed(folder / "rows.csv.gz", b"x,y\n", b"1,0\n" * 4 * MIB, 1000)), "it needs at least"
    yield table(workbook(folder / "packed.xlsx", [b" " * MIB] * 64)), "the limit is 300 times its size"
    far = b'<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'
    yield table(workbook(folder / "far.xlsx", [far])), "has over 1,048,576 rows"
    ones = pa.table({name: np.ones(10**6, np.int8) for name in "xy"})
    with parquet.ParquetWriter(folder / "rows.parquet", ones.schema) as writer:
        for _ in range(50):
            writer.write_table(ones)
    yield table(folder / "rows.parquet"), "it needs at least 0.75 GiB"
    for name, write in (("huge.xpt", pyreadstat.write_xport), ("huge.sav", pyreadstat.write_sav)):
        write(pd.DataFrame({"x": [1.0, 2], "y": [0.0, 1]}), str(folder / name))
    yield (
        table(sparse(folder / "huge.xpt", 80 * GIB, (folder / "huge.xpt").read_bytes())),
        "it needs at least",
    )
    stored = (folder / "huge.sav").read_bytes()
    stored = stored[:80] + struct.pack("<i", 10**9) + stored[84:]  # its count of rows
    yield table(sparse(folder / "huge.sav", 16 * 10**9, stored)), "it needs at least"


def arrays_and_images(folder):
    import nibabel

    from tests.data.test_manifests import CT, write_dicom, write_series

    y = {"y.npy": npy_header(0)}
    zeros = with_part(folder / "zeros.npz", "x.npy", [npy_header(2**27), *[bytes(MIB)] * 512], y)
    yield site(zeros), "it needs at least 0.50 GiB"
    yield site(with_part(folder / "claim.npz", "x.npy", [npy_header(2**40)], y)), "memory ran out"
    header = b"\0\0\x08\x01" + struct.pack(">I", 2**32 - 1)
    written(folder / "a-labels-idx1", b"\0\0\x08\x01\0\0\0\x01\0")
    yield site(sparse(folder / "a-images-idx3", 2**32 + 7, header)), "it needs at least 20.00 GiB"
    packed(folder / "b-labels-idx1.gz", b"\0\0\x08\x01\0\0\0\x01", bytes(16 * MIB), 1000)
    yield site(written(folder / "b-images-idx3.gz", b"")), "is not an idx file"

    images(folder / "pets", cat=2, dog=2)
    png(folder / "pets/cat/huge.png", 13_000, 13_000)
    yield site(folder / "pets"), "huge.png is 13,000 by 13,000 pixels, and the limit is 128 megapixels"
    masks = written(folder / "masks.csv", "path,mask\npets/dog/dog-0.png,pets/cat/huge.png\n")
    yield site(masks, image="path", mask="mask"), "set `max_megapixels` to 169"
    (header := nibabel.Nifti1Header()).set_data_shape((4096,) * 3)
    header["vox_offset"] = 352
    packed(folder / "huge.nii.gz", header.binaryblock + bytes(4), bytes(16 * MIB), 100)
    write_dicom(folder / "wide.dcm", CT[0], Rows=60_000, Columns=60_000)
    sparse(folder / "long.dcm", start=write_dicom(folder / "long.dcm", CT[0]).read_bytes())
    for file in write_series(folder / "series", CT).iterdir():
        sparse(file, 200 * MIB, file.read_bytes())
    for name in ("huge.nii.gz", "wide.dcm", "long.dcm", "series"):
        listing = written(folder / f"{name}.csv", f"path,y\n{name},1\n")
        yield site(listing, image="path", label="y"), f"{name} is too large: it needs at least"


def inputs_of_predict(folder):
    sites = Sites(folder)
    try:
        sites.start(three_tables(folder))
        sites.do(sites.federation.fit(config(), out=(run := folder / "run")))
    finally:
        sites.close()
    yield ["predict", run, line := written(folder / "line.csv", "1," * 20_000_000)], "a line of over 16 MiB"
    yield ["predict", run, huge := sparse(folder / "huge.csv")], "it needs at least"
    yield ["predict", run, huge, "--url", "sqlite:///x.db"], "is larger than 16 MiB"
    zeros = with_part(folder / "zeros.npz", "x.npy", [npy_header(2**27), *[bytes(MIB)] * 512])
    yield ["predict", run, zeros], "it needs at least 0.50 GiB"
    yield ["predict", sparse(run / "huge.safetensors"), line], "it needs at least 1,024.00 GiB"
    yield ["predict", written(folder / "deep.model.json", "[" * 10**6), line], "it is not JSON"
    yield ["predict", sparse(folder / "huge.model.json"), line], "is larger than 16 MiB"


@capped
@pytest.mark.parametrize(
    "files",
    [
        settings_files,
        *(pytest.param(f, marks=pytest.mark.slow) for f in (tables, arrays_and_images, inputs_of_predict)),
    ],
)
def test_each_is_refused_in_one_line(tmp_path, files):
    commands, causes = zip(*files(tmp_path), strict=True)
    ended = under_caps(tmp_path, commands, ["secagg_fl.settings"] if files is settings_files else HEAVY)
    wrong = [
        (command, status, error[-500:])
        for command, cause, (status, _, error) in zip(commands, causes, ended, strict=True)
        if (status, error.count("\n")) != (2, 1) or cause not in error
    ]
    assert wrong == []


@capped
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_what_users_really_bring_is_read(tmp_path):
    import nibabel

    random = np.random.default_rng(0)
    omics = io.StringIO()
    header = ",".join(["y", *(f"gene{n}" for n in range(20_000))])
    np.savetxt(omics, random.normal(size=(50, 20_001)), "%.4f", ",", header=header, comments="")
    long = "x,y\n" + "".join(f"{x:.2f},{x > 0:d}\n" for x in random.normal(size=10_000)) * 1000
    for name in ("photos", "slides"):
        images(tmp_path / name, cat=1, dog=1)
    Image.linear_gradient("L").resize((12_000, 9000)).save(tmp_path / "photos/cat/large.jpg")
    png(tmp_path / "slides/cat/huge.png", 13_000, 13_000)
    nibabel.save(nibabel.Nifti1Image(np.ones((512, 512, 600), np.int16), np.eye(4)), tmp_path / "ct.nii")
    commands = {
        "50 examples": site(written(tmp_path / "omics.csv", omics.getvalue()), label="y"),
        "10000000 examples": site(written(tmp_path / "long.csv", long), label="y"),
        "3 examples": site(tmp_path / "photos"),
        "3 examples to": site(tmp_path / "slides", max_megapixels=169),
        "1 examples": site(written(tmp_path / "ct.csv", "path,y\nct.nii,1\n"), image="path", label="y"),
    }
    ended = under_caps(tmp_path, commands.values(), HEAVY, 2 * GIB, 120)
    for count, (_, output, error) in zip(commands, ended, strict=True):
        assert count in output and "Warning" not in error, output + error


def test_an_image_beyond_pillows_own_limit_is_named_and_left_out(tmp_path):
    images(tmp_path, cat=2, dog=2)
    png(tmp_path / "cat/huge.png", 14_000, 14_000)
    splits = load({"train": tmp_path}, Path(), "d")
    assert len(splits.train) == 4 and "huge.png: it has more pixels than" in splits.faults()[-1]


def test_a_table_is_refused_once_it_has_filled_the_memory(tmp_path, monkeypatch):
    file = written(tmp_path / "t.csv", "x,y\n" + "1,0\n2,1\n" * 5000)
    monkeypatch.setattr(limits, "_ALWAYS_FITS", 0)
    rooms = iter([10**6, 10**6, 10**6])  # enough for its text and its first rows
    monkeypatch.setattr(limits, "memory_left", lambda: next(rooms, 100))
    with pytest.raises(fl.SetupError, match=r"t\.csv is too large"):
        load({"train": file, "label": "y"}, Path(), "d")


def test_a_query_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(limits, "memory_left", lambda: MIB)
    query = "with recursive n(i) as (select 1 union all select i + 1 from n) select i x, i % 2 y from n"
    keys = {"url": f"sqlite:///{written(tmp_path / 'empty.db', '')}", "query": query, "query_timeout": 30}
    with pytest.raises(fl.SetupError, match="the query is too large"):
        load({**keys, "label": "y"}, Path(), "d")


def test_the_limit_of_a_container_or_a_service_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_OWN_CGROUP", written(tmp_path / "own", "0::/system.slice/a.service\n"))
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    written(tmp_path / "system.slice/a.service/memory.max", "max\n")
    without = limits.memory_left()
    written(tmp_path / "system.slice/memory.max", f"{psutil.virtual_memory().total - GIB}\n")
    assert without - limits.memory_left() == pytest.approx(GIB, rel=0.1)


def test_settings_may_nest_as_deep_as_a_policy_allows(tmp_path):
    text = f"a = {'[' * 130}{']' * 130}\nb = '{'x.' * 500}'"
    assert str(read_toml(written(tmp_path / "job.toml", text))["a"]).count("[") == 130


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("[datasets.größe]", "größe"),
        ('rename = { "a b" = "é", Größe = "h" }', "Größe"),
        ("name = grün", None),
    ],
)
def test_a_key_with_an_accent_is_told_to_get_quotes(tmp_path, line, key):
    with pytest.raises(fl.SetupError, match=f'needs quotes, as in "{key}"' if key else "put text in"):
        read_toml(written(tmp_path / "job.toml", line))

"""Text is read as it was written, however short or odd, or else it is refused."""

import pytest

from secagg_fl.errors import SetupError
from secagg_fl.files import decoded

# A detector that scores how much a text looks like language gets several of these wrong.
WESTERN = [
    "é",
    "?\n",
    "10.0.0.1:1\n10.0.0.2:2\n",
    'dataset = "€5"\n',
    "ÉÈÀ,b,Ñandú2,outcome\n71,?,à,0\n",
    "±2;µg/l;37°C;½;“q”;™\n",
    "a\x01b,\x1b[0m,\x0c\n",
    "# coding: cp1252\nx = 'é'\n",
]
OTHERS = ["東京,서울\n", "😀,👍🏽\n", "Москва,القاهرة,ไทย\n"]
UNICODE = {"utf-8": "utf-8", "utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}


def read(folder, data, encoding=None):
    return decoded(data, folder / "file", encoding)


def with_longer_forms(text):
    return text, text * 500, "a,1\n" * 5000 + text


@pytest.mark.parametrize("text", ["", *WESTERN, *OTHERS])
def test_unicode(tmp_path, text):
    for form in with_longer_forms(text):
        for encoding, name in UNICODE.items():
            assert read(tmp_path, form.encode(encoding)) == (form, name)
        assert read(tmp_path, f"\ufeff{form}".encode("utf-16-be")) == (form, "utf-16")


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252(tmp_path, text):
    for form in with_longer_forms(text):
        assert read(tmp_path, form.encode("cp1252")) == (form, "utf-8" if text.isascii() else "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [*WESTERN, *OTHERS])
def test_utf_16_without_a_bom(tmp_path, text, encoding):
    for form in with_longer_forms(f"name\n{text}"):
        assert read(tmp_path, form.encode(encoding)) == (form, encoding)


def test_line_endings_and_the_end_mark_of_dos(tmp_path):
    assert read(tmp_path, b"a\r\nb\rc\n\x1a")[0] == "a\nb\nc\n"


def test_a_named_encoding_is_the_only_one_tried(tmp_path):
    assert read(tmp_path, "Łódź".encode("cp1250"), "cp1250") == ("Łódź", "cp1250")
    with pytest.raises(SetupError, match="not a text file"):
        read(tmp_path, "é".encode("cp1252"), "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_stray_byte_does_not_garble_the_other_lines(tmp_path, encoding):
    with pytest.raises(SetupError, match="line 901 is not UTF-8"):
        read(tmp_path, ("Zürich\n" * 900).encode(encoding) + b"Gen\xe8ve\n")


@pytest.mark.parametrize("data", [b"a\0b", b"\x81\x8d", "cut".encode("utf-16")[:-1]])
def test_other_bytes_are_refused(tmp_path, data):
    with pytest.raises(SetupError, match="not a text file"):
        read(tmp_path, data)

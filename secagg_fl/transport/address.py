"""Addresses, as written in settings and in workers.csv."""

import csv
import ipaddress
import re
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import PlainValidator

from secagg_fl.errors import SetupError
from secagg_fl.files import read_text

_FORM = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):(?P<port>[0-9]{1,5})"
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_listen(text: object) -> Address:
    """Port 0 asks for any free port."""
    match = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None or int(match["port"]) > 65535:
        raise ValueError(f'should be "host:port", such as "127.0.0.1:8701", not {text!r}')
    return Address((match["v6"] or match["host"]).lower(), int(match["port"]))


def parse_dial(text: object) -> Address:
    address = parse_listen(text)
    if address.port == 0:
        raise ValueError(f"needs the port that the other member listens on, not {text!r}")
    return address


ListenAddress = Annotated[Address, PlainValidator(parse_listen)]
DialAddress = Annotated[Address, PlainValidator(parse_dial)]


def read_addresses(path: Path) -> list[str]:
    """Column 1 of a table. Comments, empty rows and headings above the first address are skipped."""
    addresses: list[str] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        separator = re.search(r"[,;\t|]", line)
        row = next(csv.reader([line], delimiter=separator[0] if separator else ","))
        cell = row[0].strip() if row else ""
        is_heading = not addresses and not re.search(r":\s*\d+$|^[\w-]+(\.[\w-]+)+$|^localhost$", cell)
        if cell.startswith("#") or is_heading or not "".join(row).strip():
            continue
        try:
            addresses.append(str(parse_dial(cell)))
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: column 1 {error}") from None
    if not addresses:
        raise SetupError(f'{path} has no addresses. Put one "host:port" a row in column 1.')
    return addresses

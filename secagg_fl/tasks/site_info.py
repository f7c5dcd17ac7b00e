"""The public facts that a site gives about one dataset and its policy. None depends on any row."""

from typing import Any, Self

from pydantic import ConfigDict

from secagg_fl.data.schema import Schema
from secagg_fl.errors import SetupError
from secagg_fl.protocol.parameters import pack
from secagg_fl.settings import AboveZero
from secagg_fl.transport.document import Document
from secagg_fl.transport.messages import Digest, Label, Unreadable, unpack


class SiteInfo(Document):
    """Part of a site's Status. Release 0.1 gives none."""

    model_config = ConfigDict(extra="ignore")  # a later release may say more

    dataset: dict[str, Any] | None = None  # its Schema, or None if the site has none of that name
    budget: tuple[AboveZero, AboveZero] | None = None  # epsilon and delta
    require_approval: bool = False
    statistics: bool = True
    is_busy: bool = False  # only a site of release 0.2, which has no queue
    strict: bool = False
    team: tuple[tuple[Label, Digest], ...] = ()

    def encode(self) -> bytes:
        return pack(self.__dict__)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            about = cls.from_plain(unpack(data))
            about.read_schema()
        except SetupError:
            raise Unreadable("a malformed description of its dataset") from None
        return about

    def read_schema(self) -> Schema | None:
        if self.dataset is None:
            return None
        return Schema.from_plain(
            {key: value for key, value in self.dataset.items() if key in Schema.model_fields}
        )

"""The body of a task, which transport carries as opaque bytes. Every site gets the same one."""

from typing import Any, Self

from secagg_fl.errors import SetupError
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.protocol.terms import pack
from secagg_fl.settings import Name, Positive, Settings, Whole
from secagg_fl.transport.messages import Unreadable, unpack


class Packed(Settings):
    """An unknown key is refused, so that an older site never trains in another way than was asked."""

    def encode(self) -> bytes:
        return pack(self.__dict__)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            fields = unpack(data)
            if not isinstance(fields, dict):
                raise Unreadable("not a table")
            return cls.checked(fields)
        except (Unreadable, SetupError) as error:
            raise Refusal(Code.UNSUPPORTED, detail=str(error)) from None


class Request(Packed):
    dataset: Name
    round: Positive
    seed: Whole
    config: dict[str, Any]
    # By site: how many rounds counted it, and the last of them. Nothing that a site sums may depend on
    # it unchecked: two tasks that differ for one site alone would show that site's own difference.
    turns: dict[str, tuple[Whole, Whole]]

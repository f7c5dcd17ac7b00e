"""The control messages, as msgpack. The coordinator asks and the site answers, in turn on each stream.

Fields that a member does not know are ignored, so that a later release can add optional ones.
"""

from collections.abc import Container, Sized
from typing import Annotated, ClassVar, NamedTuple, TypeVar

import msgpack
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from secagg_fl.protocol.parameters import MIN_SITES, pack, sha256
from secagg_fl.protocol.v1.steps import Confirmations, Delivery, Shares, SignedKey, SumParameters
from secagg_fl.protocol.v2.pairs import Encapsulation, HybridKey
from secagg_fl.protocol.v2.ring import MaskedInput, Opening, RingParameters, TableRow

MAX_MESSAGE_BYTES = 8 << 20
_MAX_ITEMS = 100_000  # in any one list or map
_MAX_VALUES = 400_000  # a wrong value takes one byte to send, and hundreds to hold and report
_MAX_SIGNED_KEY_BYTES = 2048
STREAMS = TRAINING, SCORING = 0, 1  # version 1 of the protocol has only the first

Digest = Annotated[bytes, Field(min_length=32, max_length=32)]
Label = Annotated[str, Field(max_length=200)]
BlobList = tuple[tuple[Digest, Annotated[int, Field(ge=0)]], ...]  # each one's digest and size
Point = tuple[Label, Annotated[int, Field(ge=0, lt=2**63)], float]  # a curve's name, a step and a value


class Unreadable(Exception):
    """What arrived is not the message that was due."""


class Message(BaseModel):
    """A tag and named fields."""

    model_config = ConfigDict(strict=True, frozen=True, validate_by_name=True)
    tag: ClassVar[str]  # its name on the wire, which never changes
    optional: ClassVar[tuple[str, ...]] = ()  # fields that release 0.1 lacks, left out when empty
    stream: Annotated[int, Field(ge=TRAINING, le=SCORING)] = TRAINING  # an answer has its request's

    def encode(self) -> bytes:
        empty = [name for name in ("stream", *self.optional) if not getattr(self, name)]
        return pack((self.tag, wire_fields(self, omit=empty)))


def wire_fields(model: BaseModel, omit: Container[str]) -> dict[str, object]:
    """A field with an alias travels under that name."""
    fields = type(model).model_fields
    return {fields[name].alias or name: value for name, value in vars(model).items() if name not in omit}


# From the coordinator.


class Greeting(Message):
    """Opens every link. This message and Incompatible keep their form in every version."""

    tag = "Greeting"
    versions: Annotated[tuple[int, ...], Field(max_length=16)]
    release: Label
    run: Annotated[bytes, Field(min_length=16, max_length=16)]
    read_only: bool = Field(False, alias="looking")  # a check, which trains nothing and takes no job's place
    queues: bool = False  # the coordinator can read Queued
    rounds: Annotated[int, Field(ge=0, lt=2**63)] = 0  # of the job, for the site's status
    job: Annotated[bytes, Field(max_length=16)] = b""  # the same in the runs of one cross-validation
    optional = ("read_only", "queues", "rounds", "job")


class GetStatus(Message):
    """Asks whom the site trusts, and about one dataset."""

    tag = "AskStanding"
    dataset: Label = ""
    optional = ("dataset",)


class ProposeTeam(Message):
    """A strict site pins these sites for the dataset, unless it has a team. Its Status says which it has."""

    tag = "AskTeam"
    dataset: Label
    members: tuple[tuple[Label, Digest], ...]


class RingSum(NamedTuple):
    """A sum of version 2, and what the site has not been sent yet of all that it needs for that."""

    params: RingParameters
    table: tuple[TableRow, ...] = ()
    pairings: tuple[tuple[HybridKey, Encapsulation], ...] = ()


class RunTask(Message):
    """The blobs that the site lacks follow as a stream of raw blocks."""

    tag = "Task"
    kind: Label
    body: bytes
    blobs: BlobList
    following: tuple[int, ...] = ()  # positions in `blobs`
    # The sum that is expected next. Opening it now saves a round trip.
    params: SumParameters | None = Field(None, alias="terms")
    metrics: bool = False  # asks a site that shares them for its own curves and figures
    protocol: int | None = None  # of the sums that follow, unless it is 1
    ring: RingSum | None = None  # as `params`, in version 2
    keep: tuple[int, int] | None = None  # where a part of `body` starts and ends that later tasks repeat
    kept_at: int | None = None  # where `body` lacks that part
    optional = ("metrics", "protocol", "ring", "keep", "kept_at")

    def digest(self) -> bytes:
        return sha256(pack((self.kind, self.body, self.blobs)))


class AskShares(Message):
    """Opens a sum."""

    tag = "AskShares"
    params: SumParameters = Field(alias="terms")


class AskUpload(Message):
    """Delivers the others' shares, and asks for the masked input."""

    tag = "AskUpload"
    delivery: Delivery
    confirm: bool = False  # also confirm the senders as the survivors, which saves a round trip


class AskConfirm(Message):
    """Names the sites whose input arrived."""

    tag = "AskConfirm"
    survivors: tuple[int, ...]


class AskUnmask(Message):
    """Delivers the others' confirmations, and asks for the shares that unmask the sum."""

    tag = "AskUnmask"
    confirmations: Confirmations


class AskPair(Message):
    """The keys of new neighbours, each with a higher identity key than the site's."""

    tag = "AskPair"
    keys: tuple[HybridKey, ...]


class AskInput(Message):
    """Asks for the masked input."""

    tag = "AskInput"
    ring: RingSum


class AskOpen(Message):
    """Every input of that sum is whole."""

    tag = "AskOpen"
    number: int


# From a site. Nothing here may depend on its data, unless it is masked or its policy shares it.


def _small(key: SignedKey | HybridKey) -> SignedKey | HybridKey:
    if len(pack(key)) > _MAX_SIGNED_KEY_BYTES:  # it goes to other sites, and a huge one would cut their links
        raise ValueError("too large")
    return key


class Hello(Message):
    """Accepts the greeting, with a key for each of its versions that the site allows."""

    tag = "Hello"
    version: int  # the highest of those
    release: Label
    signed_key: Annotated[SignedKey, AfterValidator(_small)] | None = Field(None, alias="card")
    holds: tuple[Digest, ...]  # blobs left from an earlier link of this run
    kinds: Annotated[tuple[Label, ...], Field(max_length=64)] = ()  # of task; release 0.1 names none
    hybrid_key: Annotated[HybridKey, AfterValidator(_small)] | None = None
    optional = ("signed_key", "kinds", "hybrid_key")


class Incompatible(Message):
    """Declines the greeting, since the two share no protocol version."""

    tag = "Incompatible"
    versions: Annotated[tuple[int, ...], Field(max_length=16)]
    release: Label


class Status(Message):
    """Whom the site will share a sum with."""

    tag = "Standing"
    trusts: tuple[tuple[Label, Digest], ...]
    min_workers: Annotated[int, Field(ge=MIN_SITES)]
    info: bytes = Field(b"", alias="about")  # public facts about the dataset that was named
    colluders: Annotated[int, Field(ge=0)] = 0
    optional = ("info", "colluders")


class Queued(Message):
    """The task waits for its turn. It is sent again, with no `behind`, as the task begins."""

    tag = "Queued"
    behind: Label = ""


class Progress(Message):
    """Sent any number of times before Ready, and only if the task asked for metrics."""

    tag = "Progress"
    points: tuple[Point, ...]


class Ready(Message):
    """The task is done."""

    tag = "Ready"
    fields: tuple[Label, ...]  # the names of the exact numbers that it now holds
    shares: Shares | None = None
    metrics: tuple[tuple[Label, float], ...] = Field((), max_length=1000, alias="figures")
    tensors: BlobList = ()  # a model that it shows, which follows as raw blocks
    masked: MaskedInput | None = None  # for the task's `ring`
    optional = ("metrics", "tensors", "masked")


class Shared(Message):
    """The site's shares, each sealed for another site."""

    tag = "Shared"
    shares: Shares


class Uploading(Message):
    """The masked vector follows as raw blocks, and then Uploaded or Input."""

    tag = "Uploading"


class Uploaded(Message):
    """The end of the masked input."""

    tag = "Uploaded"
    exact_part: bytes
    tags: bytes = b""


class Confirmed(Message):
    """The site's word on the survivors, for each of them."""

    tag = "Confirmed"
    tags: bytes


class Revealed(Message):
    """One share for each sender: of a survivor's seed, or of a leaver's mask key."""

    tag = "Revealed"
    shares: bytes


class Paired(Message):
    """An encapsulation for each of the keys."""

    tag = "Paired"
    encapsulations: tuple[Encapsulation, ...]


class Input(Message):
    """The end of the masked input."""

    tag = "Input"
    masked: MaskedInput


class Opened(Message):
    """What takes the site's self mask off, and that of a neighbour that is silent."""

    tag = "Opened"
    opening: Opening


class Refused(Message):
    """Any request may get this answer. The code is a name in protocol/refusal.py."""

    tag = "Refused"
    code: Label
    about: Label = ""


ANSWERS = (
    Ready,
    Input,
    Opened,
    Uploading,
    Paired,
    Shared,
    Uploaded,
    Confirmed,
    Revealed,
    Status,
    Queued,
    Progress,
    Refused,
)
M = TypeVar("M", bound=Message)


def unpack(data: bytes) -> object:
    """Plain data only, with tuples for lists."""
    values = 0

    def count(container: Sized) -> Sized:
        nonlocal values
        values += len(container) or 1
        if values > _MAX_VALUES:
            raise ValueError("too many values")
        return container

    counted = {"list_hook": count, "object_hook": count} if len(data) > _MAX_VALUES // 2 else {}
    try:
        return msgpack.unpackb(
            data, use_list=False, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS, max_ext_len=0, **counted
        )
    except (ValueError, msgpack.UnpackException):
        raise Unreadable("a message that is not well-formed, or holds too much") from None


def decode(data: bytes, *expected: type[M]) -> M:
    match unpack(data):
        case (str(name), dict(fields)):
            for kind in expected:
                if kind.tag == name:
                    try:
                        return kind.model_validate(fields, by_name=False)
                    except ValueError:
                        raise Unreadable(f"a malformed {name} message") from None
    raise Unreadable("a message of another kind than was due")

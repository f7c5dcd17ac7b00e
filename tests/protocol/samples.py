"""One sample of every control message, and of the two documents inside a task."""

from secagg_fl.model.global_model import ModelSpec
from secagg_fl.model.state import TensorSpec
from secagg_fl.protocol.parameters import Group, Layout, Segment
from secagg_fl.protocol.v1.steps import Confirmations, Delivery, Shares, SignedKey, SumParameters
from secagg_fl.protocol.v2.pairs import Encapsulation, HybridKey
from secagg_fl.protocol.v2.ring import MaskedInput, Opening, RingParameters, TableRow
from secagg_fl.tasks.request import Request
from secagg_fl.transport import messages as m

_DIGEST = b"d" * 32
_CARD = SignedKey("a", b"key", (), b"signed")
_TERMS = SumParameters(
    7, "main", (_CARD,), 3, Layout(("weight",), (Group("update", (Segment("w", 6, -2),)),), 16)
)
_SHARES = Shares(b"key", b"hash", b"sealed")
_HYBRID_KEY = HybridKey("a", b"x25519", b"ml-kem", ("model",), b"signed")
_ENCAPSULATION = Encapsulation(b"ciphertext", b"proof")
_RING = m.RingSum(
    RingParameters(7, "main", _DIGEST, b"\xe0", 1, _TERMS.layout),
    (TableRow("a", b"identity", _DIGEST, ("model",)),),
    ((_HYBRID_KEY, _ENCAPSULATION),),
)
_MASKED = MaskedInput(b"words", b"hash", b"tags", b"shares")

MESSAGES = [
    m.Greeting(versions=(1,), release="1.0", run=b"r" * 16),
    m.GetStatus(),
    m.ProposeTeam(dataset="d", members=(("a", _DIGEST),)),
    m.RunTask(kind="train", body=b"body", blobs=((_DIGEST, 300),), following=(0,), params=_TERMS),
    m.AskShares(params=_TERMS),
    m.AskUpload(delivery=Delivery((0, 2), b"keys", b"sealed"), confirm=True),
    m.AskConfirm(survivors=(0, 2)),
    m.AskUnmask(confirmations=Confirmations((0, 2), b"tags")),
    m.Hello(version=1, release="1.0", signed_key=_CARD, holds=(_DIGEST,)),
    m.Incompatible(versions=(2, 3), release="2.0"),
    m.Status(trusts=(("a", _DIGEST),), min_workers=3),
    m.Ready(fields=("weight",), shares=_SHARES),
    m.Progress(points=(("loss", 1, 0.5),)),
    m.Queued(behind="a task"),
    m.Shared(shares=_SHARES),
    m.Uploading(),
    m.Uploaded(exact_part=b"words", tags=b"tags"),
    m.Confirmed(tags=b"tags"),
    m.Revealed(shares=b"shares"),
    m.Refused(code="BAD_ENVELOPE", about="b"),
    m.AskPair(keys=(_HYBRID_KEY,)),
    m.AskInput(ring=_RING),
    m.AskOpen(number=7, stream=m.SCORING),
    m.Paired(encapsulations=(_ENCAPSULATION,)),
    m.Input(masked=_MASKED),
    m.Opened(opening=Opening(b"seed", b"pads"), stream=m.SCORING),
]
WIDENED = [  # messages of version 1, with the fields that version 2 adds
    m.Greeting(versions=(2,), release="1.0", run=b"r" * 16, queues=True, rounds=5, job=b"j"),
    m.RunTask(kind="score", body=b"body", blobs=(), protocol=2, ring=_RING, stream=m.SCORING),
    m.Hello(version=2, release="1.0", holds=(), hybrid_key=_HYBRID_KEY),
    m.Status(trusts=(), min_workers=3, colluders=2),
    m.Ready(fields=(), masked=_MASKED),
]
DOCUMENTS = [
    Request(dataset="d", round=2, seed=0, config={"optimizer_args": {"lr": 0.5}}, turns={"a": (1, 1)}),
    ModelSpec(graph=b"graph", state=(TensorSpec("w", "float32", (2, 3)),), constants=()),
]

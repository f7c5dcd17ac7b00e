"""The bytes on the wire. A change here breaks members of earlier releases, so it needs a new version."""

import hashlib

import msgpack
import numpy as np
import pytest

from secagg_fl.protocol.refusal import Code
from secagg_fl.transport import messages as m
from tests.protocol.core import Table, contribution, summed
from tests.protocol.samples import DOCUMENTS, MESSAGES, WIDENED

DIGEST = b"d" * 32
CARD = ["a", b"key", [], b"signed"]
LAYOUT = [["weight"], [["update", [["w", 6, -2]]]], 16]
TERMS = [7, "main", [CARD], 3, LAYOUT]
HYBRID_KEY, ENCAPSULATION = ["a", b"x25519", b"ml-kem", ["model"], b"signed"], [b"ciphertext", b"proof"]
RING = [
    [7, "main", DIGEST, b"\xe0", 1, LAYOUT],
    [["a", b"identity", DIGEST, ["model"]]],
    [[HYBRID_KEY, ENCAPSULATION]],
]
MASKED = [b"words", b"hash", b"tags", b"shares"]
SHARES = [b"key", b"hash", b"sealed"]
FIELDS = {
    "Greeting": {"versions": [1], "release": "1.0", "run": b"r" * 16},
    "AskStanding": {},
    "Queued": {"behind": "a task"},
    "AskTeam": {"dataset": "d", "members": [["a", DIGEST]]},
    "Task": {"kind": "train", "body": b"body", "blobs": [[DIGEST, 300]], "following": [0], "terms": TERMS},
    "AskShares": {"terms": TERMS},
    "AskUpload": {"delivery": [[0, 2], b"keys", b"sealed"], "confirm": True},
    "AskConfirm": {"survivors": [0, 2]},
    "AskUnmask": {"confirmations": [[0, 2], b"tags"]},
    "Hello": {"version": 1, "release": "1.0", "card": CARD, "holds": [DIGEST]},
    "Incompatible": {"versions": [2, 3], "release": "2.0"},
    "Standing": {"trusts": [["a", DIGEST]], "min_workers": 3},
    "Ready": {"fields": ["weight"], "shares": SHARES},
    "Progress": {"points": [["loss", 1, 0.5]]},
    "Shared": {"shares": SHARES},
    "Uploading": {},
    "Uploaded": {"exact_part": b"words", "tags": b"tags"},
    "Confirmed": {"tags": b"tags"},
    "Revealed": {"shares": b"shares"},
    "Refused": {"code": "BAD_ENVELOPE", "about": "b"},
    "AskPair": {"keys": [HYBRID_KEY]},
    "AskInput": {"ring": RING},
    "AskOpen": {"stream": 1, "number": 7},
    "Paired": {"encapsulations": [ENCAPSULATION]},
    "Input": {"masked": MASKED},
    "Opened": {"stream": 1, "opening": [b"seed", b"pads"]},
}
WIDENED_FIELDS = {
    "Greeting": {
        "versions": [2],
        "release": "1.0",
        "run": b"r" * 16,
        "queues": True,
        "rounds": 5,
        "job": b"j",
    },
    "Task": {
        "stream": 1,
        "kind": "score",
        "body": b"body",
        "blobs": [],
        "following": [],
        "terms": None,
        "protocol": 2,
        "ring": RING,
    },
    "Hello": {"version": 2, "release": "1.0", "holds": [], "hybrid_key": HYBRID_KEY},
    "Standing": {"trusts": [], "min_workers": 3, "colluders": 2},
    "Ready": {"fields": [], "shares": None, "masked": MASKED},
}
REFUSAL_CODES = """
    BUSY NO_DATASET NO_MODEL NO_TRAINER NO_SCORER NO_EXAMPLES NO_TEST_SPLIT UNSUPPORTED MODEL_REFUSED
    MODEL_DIFFERS MISFIT NOT_APPROVED OVER_LIMIT NOT_FINITE FAILED BROKEN_TRUST NO_AUDIT_LOG NOT_SHARED
    NO_STATE STATE_DIFFERS CANNOT_STORE NO_LOCAL_MODEL NEEDS_RECIPE COLUMNS CLASSES NO_STATISTICS
    NEEDS_PRIVACY NOT_PRIVATE WITHHELD OVER_BUDGET BROKEN_LEDGER NO_EXTRA MALFORMED OUT_OF_ORDER
    OLD_SUM_NUMBER NOTHING_HELD BAD_LAYOUT UNSORTED_MEMBERS UNTRUSTED_MEMBER BAD_CHANNEL_KEY NOT_A_MEMBER
    LOW_THRESHOLD NOT_IN_BOUNDS BAD_ENVELOPE TOO_FEW UNKNOWN_SURVIVOR NOT_CONFIRMED
    NOT_PAIRED OTHER_TABLE OLD_PROTOCOL NO_TEAM SMALL_TEAM TEAM_DIFFERS BROKEN_TEAMS PART_OF_TEAM
    OTHER_UNIT NO_SHARED_NOISE NOISE_AMONG NO_GROUP OTHER_ROUNDS DAMAGED_STATE
"""


def test_every_tag_and_refusal_code_keeps_its_spelling():
    assert {kind.tag for kind in m.Message.__subclasses__()} == FIELDS.keys()
    assert Code.__members__.keys() >= set(REFUSAL_CODES.split())


@pytest.mark.parametrize("kind", m.Message.__subclasses__())
def test_each_control_message(kind):
    (sample,) = (message for message in MESSAGES if type(message) is kind)
    name = kind.tag
    assert sample.encode() == msgpack.packb([name, FIELDS[name]])
    assert m.decode(sample.encode(), kind) == sample
    assert m.decode(msgpack.packb([name, {**FIELDS[name], "added later": 1}]), kind) == sample


@pytest.mark.parametrize("sample", WIDENED, ids=lambda sample: sample.tag)
def test_the_fields_that_version_2_adds(sample):
    assert sample.encode() == msgpack.packb([sample.tag, WIDENED_FIELDS[sample.tag]])
    assert m.decode(sample.encode(), type(sample)) == sample


def test_a_request_and_a_blueprint():
    request = {"dataset": "d", "round": 2, "seed": 0, "config": {"optimizer_args": {"lr": 0.5}}}
    assert [document.encode() for document in DOCUMENTS] == [
        msgpack.packb({**request, "turns": {"a": [1, 1]}}),
        msgpack.packb({"graph": b"graph", "state": [["w", "float32", [2, 3]]], "constants": []}),
    ]


def test_the_digest_of_a_task():
    (task,) = (message for message in MESSAGES if isinstance(message, m.RunTask))
    assert task.digest() == hashlib.sha256(msgpack.packb(["train", b"body", [[DIGEST, 300]]])).digest()


def test_one_seeded_sum_with_a_leaver():
    ramp = (np.arange(70_000) % 1001 - 500) / 512
    table = Table([contribution(site + 1, w=ramp, b=[site / 8]) for site in range(5)], seed=2017)
    total = table.both(leaving={3: "mid-upload"})
    assert summed(total, "w").tolist() == (11 * ramp).tolist()

    digests = {"Card": hashlib.sha256(msgpack.packb(table.params.members))}
    for _, sent in table.wire:
        data = sent if isinstance(sent, bytes) else sent.encode()
        digests.setdefault(getattr(sent, "tag", "bytes"), hashlib.sha256()).update(data)
    assert {kind: digest.hexdigest()[:32] for kind, digest in digests.items()} == {
        "Card": "6c0561124aa157437dbd623270ba1f97",
        "Shared": "ea5be48b9a2a3810c9c614e772f4b4d9",
        "Uploaded": "e50c0fc5e03f5832eee48e65dc98c70e",
        "Confirmed": "3a15b9826ecfed05d0342a9069aa3f7e",
        "Revealed": "b4bbe73b26f7c70681f7cc427cf9114b",
        "bytes": "d5b5b949dc429bac6a4b7266bba8115c",
    }

"""A site's side of the secure sum, with every reason that it has to refuse.

upload   The number is new. The site holds something to sum, and the layout asks only for that.
         The cohort is a set of trusted sites, this one among them, and it has a secret with each neighbour.
         The sum bears as many colluders as the site asks for, and has enough sites to hide it.
         A strict site's whole team is in it. An input with noise is uploaded only once.
open     That very sum is the last that it uploaded to. Its input then enters no other of that purpose.

It never gives up a pair's secret, or a mask made from one, and only those hold against a coordinator that
lies: that can open any sum with the pads of a few neighbours, and so have one input in several totals.

A link has two streams, so that one model can be scored while the next is trained. Each has its own numbers,
held input and open sum.
"""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from secagg_fl.protocol import shamir, thresholds
from secagg_fl.protocol.contribution import Contribution, Team
from secagg_fl.protocol.keys import TAG_BYTES, Keys
from secagg_fl.protocol.masks import pair_mask, self_mask
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.protocol.shamir import SECRET_BYTES, SHARE_BYTES
from secagg_fl.protocol.upload import Held, Rules, Upload
from secagg_fl.protocol.v2 import ring
from secagg_fl.protocol.v2.pairs import PairSecrets
from secagg_fl.protocol.v2.ring import MaskedInput, Opening, RingParameters, TableRow


class RingUpload(NamedTuple):
    """Send each of `masked.blocks()`, and then `end()`."""

    names: list[str]  # the cohort's
    masked: Upload
    seed_hash: bytes
    tags: bytes
    shares: bytes

    def end(self) -> MaskedInput:
        return MaskedInput(self.masked.exact_part(), self.seed_hash, self.tags, self.shares)


class _OpenSum(NamedTuple):
    params: RingParameters
    names: list[str]
    opening: Opening


@dataclass
class _Stream:
    last_number: int = 0
    held: Held | None = None
    open_sum: _OpenSum | None = None


class RingClient:
    """One link's part in its sums."""

    def __init__(self, pairs: PairSecrets, run: bytes) -> None:
        self.pairs, self._run = pairs, run
        self._streams: dict[int, _Stream] = defaultdict(_Stream)
        self.take_table(())

    def take_table(self, table: Sequence[TableRow]) -> None:
        """Nothing in it is believed yet: each sum checks the rows of its cohort."""
        self._table, self._table_digest = table, ring.table_digest(table)

    def hold(self, stream: int, task_digest: bytes, contribution: Contribution) -> None:
        self.forget(stream)
        self._streams[stream].held = Held(task_digest, contribution)

    def forget(self, stream: int) -> None:
        """Before a task. Tensors go on every stream, since they are read from the model that it resets."""
        for number, state in self._streams.items():
            if number == stream or (state.held and state.held.contribution.groups):
                state.held = state.open_sum = None

    def upload(self, stream: int, params: RingParameters, rules: Rules) -> RingUpload:
        state = self._streams[stream]
        state.open_sum = None  # so a sum that is given up can never be opened
        require(params.number > state.last_number, Code.OLD_SUM_NUMBER)
        state.last_number = params.number
        if (held := state.held) is None:
            raise Refusal(Code.NOTHING_HELD)
        cohort, me = self._cohort(params, rules), self.pairs.row
        names = [row.name for row in cohort]
        require(held.contribution.sites in (None, frozenset(names)), Code.OTHER_SITES)
        values = held.values_for(params.purpose, params.layout, names)
        keys = Keys(params.context(self._run, stream, held.task_digest))
        peers = self._peers(cohort, params.colluders, held.contribution.team, rules, keys)

        seed = secrets.token_bytes(SECRET_BYTES)
        masks = [self_mask(seed, me.name), *(pair_mask(secret, me.name, peer) for peer, secret in peers)]
        tags = [keys.derive(secret, "tag", length=TAG_BYTES) for _, secret in peers]
        own_pads = [keys.derive(secret, "pad", me.name, length=SHARE_BYTES) for _, secret in peers]
        their_pads = [keys.derive(secret, "pad", peer, length=SHARE_BYTES) for peer, secret in peers]
        shares = shamir.split(seed, params.colluders + 1, len(peers), secrets.token_bytes)
        state.open_sum = _OpenSum(params, names, Opening(seed, b"".join(their_pads)))
        if held.contribution.noise:  # a second upload would have other noise, and the two could be averaged
            state.held = None
        masked = Upload(keys, masks, values, held.contribution, params.layout)
        padded = b"".join(map(ring.xor, shares, own_pads))
        return RingUpload(names, masked, keys.seed_hash(seed, me.name), b"".join(tags), padded)

    def open(self, stream: int, number: int) -> Opening:
        state = self._streams[stream]
        current, state.open_sum = state.open_sum, None
        if current is None or current.params.number != number:
            raise Refusal(Code.OUT_OF_ORDER)
        if state.held and current.params.purpose == "bounds":
            state.held.bounds_survivors = frozenset(current.names)
        else:
            state.held = None
        return current.opening

    def _peers(
        self, cohort: list[TableRow], colluders: int, team: Team | None, rules: Rules, keys: Keys
    ) -> list[tuple[str, bytes]]:
        """Each neighbour's name and secret.

        That with a team-mate also rests on the team and the lineage, so the mask cancels only against a
        site that has pinned the same team, and whose kept state came from the same tasks.
        """
        require(team is not None or not rules.strict, Code.NO_TEAM)
        members = team.members if team else ()
        mates = [place for place, row in enumerate(cohort) if (row.name, row.identity_key) in members]
        require(len(mates) == len(members), Code.PART_OF_TEAM)
        require(team is None or len(members) >= rules.smallest_cohort, Code.SMALL_TEAM)
        own, reach, peers = cohort.index(self.pairs.row), ring.reach(len(cohort), colluders), []
        for place in ring.neighbours(own, len(cohort), reach, mates):
            secret = self.pairs.secret_with(cohort[place])
            if place in mates:
                secret = keys.derive(secret, "team", sha256(pack(team)).hex())
            peers.append((cohort[place].name, secret))
        return peers

    def _cohort(self, params: RingParameters, rules: Rules) -> list[TableRow]:
        require(params.table_digest == self._table_digest, Code.OTHER_TABLE)
        cohort, me = ring.from_bitmap(params.cohort, self._table), self.pairs.row
        require(all(a.identity_key < b.identity_key for a, b in pairwise(cohort)), Code.UNSORTED_MEMBERS)
        for row in cohort:
            require(rules.sites.get(row.name) == row.identity_key, Code.UNTRUSTED_MEMBER, row.name)
        require(me in cohort, Code.NOT_A_MEMBER)
        own_colluders = ring.colluders_borne(rules.min_workers, rules.colluders)
        require(params.colluders >= own_colluders, Code.LOW_THRESHOLD)
        require(len(cohort) >= params.colluders + 2, Code.TOO_FEW)
        require(len(cohort) >= rules.min_workers, Code.TOO_FEW)
        disclosing = thresholds.count_disclosing(cohort)
        quantities = thresholds.quantities_of(params.purpose, params.layout)
        hiders = rules.smallest_cohort  # one that is honest, beside the colluders
        require(len(cohort) >= thresholds.threshold_to_hide(me, hiders, disclosing, quantities), Code.TOO_FEW)
        return cohort

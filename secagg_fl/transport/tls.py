"""Mutual TLS 1.3 in which the only acceptable certificates are those in trust/."""

import ssl
from collections.abc import Mapping

from secagg_fl.errors import SetupError
from secagg_fl.transport.identity import KEY_FILE, Member, key_in
from secagg_fl.transport.trust import TrustFolder


class Tls:
    def __init__(self, trust: TrustFolder) -> None:
        self._trust = trust
        self.own = trust.identity().member
        self._built_for: Mapping[str, Member] | None = None
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def context(self, *, server: bool) -> ssl.SSLContext:
        members = self._trust()
        if members is not self._built_for:
            self._built_for, self._contexts = members, {}
        if members.get(self.own.name) != self.own:
            raise SetupError(f"this member's own certificate in {self._trust.path} changed. Restart it.")
        if server not in self._contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False  # a member is its key, not its address
            context.verify_mode = ssl.CERT_REQUIRED
            if server:
                context.num_tickets = 0  # a resumed session would skip the check of trust/
            context.load_cert_chain(self._trust.file_of(self.own), self._trust.member_folder / KEY_FILE)
            context.load_verify_locations(cadata=b"".join(m.certificate for m in members.values()).decode())
            self._contexts[server] = context
        return self._contexts[server]

    def peer(self, connection: ssl.SSLObject) -> Member | None:
        """Pins the key itself, so that a certificate which a trusted member merely signed is nobody."""
        member = self._trust.holder_of(key_in(connection.getpeercert(binary_form=True) or b""))
        return None if member == self.own else member

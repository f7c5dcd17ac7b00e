"""Dialling one address, directly or through an HTTP proxy, and saying in plain words why it did not work."""

import os
import socket
import ssl
import urllib.request
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from pydantic import PlainValidator
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidMessage, InvalidProxyStatus, ProxyError, WebSocketException

from secagg_fl.errors import SetupError
from secagg_fl.text import os_reason
from secagg_fl.transport import websocket
from secagg_fl.transport.address import Address
from secagg_fl.transport.trust import Tls
from secagg_fl.transport.websocket import Listening, WebSocketLink

_PROXY_FORM = '"http://host:port" or "http://user:password@host:port"'
_DIAL_SECONDS = 10.0  # past this, TCP's own retries grow further apart than a fresh dial's
_ISSUED_BY_AN_AUTHORITY = (2, 19, 20, 21)  # OpenSSL's verify codes


class ConnectFailure(NamedTuple):
    """Why there is no link to a member."""

    reason: str
    refused: bool = False  # a person must act, so there is no point in waiting


class DialFailed(Exception):
    """What `dial` raises, with the fields of a ConnectFailure."""

    def __init__(self, reason: str, refused: bool = False) -> None:
        super().__init__(reason)
        self.refused = refused


class _Dialled(Listening, ClientConnection):
    pass


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # only the address in the settings is ever dialled


async def dial(address: Address, place: int, tls: Tls, proxy: str | None, max_message: int) -> WebSocketLink:
    try:
        connection = await _Connect(
            f"wss://{address}",
            ssl=tls.context(server=False),
            proxy=proxy,
            create_connection=_Dialled,
            user_agent_header=None,
            **websocket.options(max_message, _DIAL_SECONDS),
        )
    except (OSError, EOFError, WebSocketException, UnicodeError) as error:
        raise _explain(error, tls.own.name, proxy) from None
    assert isinstance(connection, _Dialled)
    peer = None
    try:
        peer = tls.peer(connection.transport.get_extra_info("ssl_object"))
    finally:
        if peer is None:
            connection.transport.abort()
    if peer is None:
        raise DialFailed("its key is not that of another member in trust/", refused=True)
    return WebSocketLink(connection, peer, place)


def _explain(error: Exception, own_name: str, proxy: str | None) -> DialFailed:
    via = f"the proxy {urlsplit(proxy).netloc.rpartition('@')[2]}" if proxy else ""  # without its password
    through = f" through {via}" if via else ""
    match error:
        case InvalidProxyStatus(response=response) if response.status_code == 407:
            fix = 'put the right ones in `proxy` as "http://user:password@host:port"'
            return DialFailed(f"{via} did not accept the user name and password (HTTP 407); {fix}", True)
        case InvalidProxyStatus(response=response) if response.status_code >= 500:
            return DialFailed(f"{via} could not reach it (HTTP {response.status_code}); is it running?")
        case InvalidProxyStatus(response=response):
            fix = "ask for that address to be allowed; many proxies allow only port 443"
            return DialFailed(f"{via} refused the connection (HTTP {response.status_code}); {fix}", True)
        case ProxyError():
            return DialFailed(f"{via} did not answer as an HTTP proxy; check `proxy`")
        case ssl.SSLCertVerificationError(verify_code=code) if code in _ISSUED_BY_AN_AUTHORITY:
            who = (
                f"{via} inspects TLS" if via else "a firewall inspects TLS, or this is another kind of server"
            )
            fix = "check the address, and ask for it to be exempt from inspection"
            return DialFailed(f"its certificate is no member's: {who}; {fix}", True)
        case ssl.SSLCertVerificationError():
            reason = (
                "its key is not in this member's trust/; use the latest roster, or add its .crt file with "
                "`secagg-fl trust`"
            )
            return DialFailed(reason + (f", or ask whether {via} inspects TLS" if via else ""), True)
        case InvalidMessage() | ssl.SSLError(reason="TLSV1_ALERT_UNKNOWN_CA" | "TLSV1_ALERT_DECRYPT_ERROR"):
            # In TLS 1.3 the server checks our certificate after our side of the handshake has ended.
            reason = (
                f"it hung up on this member's key; have it use the latest roster, or add {own_name}.crt to "
                "its trust/ with `secagg-fl trust`"
            )
            return DialFailed(reason, True)
        case ssl.SSLError() | WebSocketException():
            return DialFailed("what answers there is not a secagg-fl member; check the address and port")
        case socket.gaierror() | UnicodeError():
            return DialFailed(f"the host name{f' of {via}' if via else ''} was not found; check it")
        case TimeoutError():
            return DialFailed(f"no answer{through}; check the address and firewalls")
        case ConnectionRefusedError():
            return DialFailed(f"{via or 'its host'} refused the connection; is it running on that port?")
        case OSError(errno=int(number)):
            return DialFailed(f"it cannot be reached{through}: {os.strerror(number)}")
        case OSError() if not isinstance(error, ConnectionError):
            return DialFailed(f"it cannot be reached{through}: {os_reason(error)}")
    return DialFailed("the link was lost while it was being opened")


def _is_proxy_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        unquote(parts.netloc, errors="strict")
        has_both_or_neither = (parts.username is None) == (parts.password is None)
        is_bare = parts.path in ("", "/") and not parts.query and not parts.fragment and parts.port != 0
        return parts.scheme in ("http", "https") and bool(parts.hostname) and is_bare and has_both_or_neither
    except ValueError:
        return False


def _check_proxy(value: object) -> object:
    if value is None or value is False or (isinstance(value, str) and _is_proxy_url(value)):
        return value
    # The value is not shown, since it may hold a password.
    raise ValueError(f"should be false, {_PROXY_FORM}, with any / # ? or @ in the password percent-encoded")


ProxySetting = Annotated[str | Literal[False] | None, PlainValidator(_check_proxy)]


def _covers(entry: str, address: Address) -> bool:
    """The forms in no_proxy that urllib passes over. No name is looked up to see if it lies in a range."""
    with suppress(ValueError):
        return ip_address(address.host) in ip_network(entry.replace("[", "").replace("]", ""), strict=False)
    pattern = f"*{entry}" if entry.startswith(".") else entry
    return any(fnmatchcase(form, pattern) for form in (address.host.rstrip("."), str(address)))


def proxy_for(address: Address, setting: str | Literal[False] | None) -> str | None:
    """None as the setting asks the environment, which never gets a say about loopback."""
    if setting is not None:
        return setting or None
    if address.is_loopback or urllib.request.proxy_bypass(str(address)):
        return None
    known = urllib.request.getproxies()
    if any(_covers(entry, address) for entry in known.get("no", "").lower().replace(",", " ").split()):
        return None
    url = next((known[scheme] for scheme in ("wss", "https", "http", "all") if known.get(scheme)), None)
    if url is None:
        return None
    url = url if "://" in url else f"http://{url}"
    if not _is_proxy_url(url):
        raise SetupError(
            f"the proxy in the environment is not of the form {_PROXY_FORM}. Set `proxy` to one, or to false."
        )
    return url

"""Which HTTP proxy a dial goes through."""

import urllib.request
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import PlainValidator

from secagg_fl.errors import SetupError
from secagg_fl.transport.address import Address

_FORM = '"http://host:port" or "http://user:password@host:port"'


def _is_proxy_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        unquote(parts.netloc, errors="strict")
        has_both_or_neither = (parts.username is None) == (parts.password is None)
        is_bare = parts.path in ("", "/") and not parts.query and not parts.fragment and parts.port != 0
        return parts.scheme in ("http", "https") and bool(parts.hostname) and is_bare and has_both_or_neither
    except ValueError:
        return False


def _check(value: object) -> object:
    if value is None or value is False or (isinstance(value, str) and _is_proxy_url(value)):
        return value
    # The value is not shown, since it may hold a password.
    raise ValueError(f"should be false, {_FORM}, with any / # ? or @ in the password percent-encoded")


ProxySetting = Annotated[str | Literal[False] | None, PlainValidator(_check)]


def proxy_for(address: Address, setting: str | Literal[False] | None) -> str | None:
    """None as the setting asks the environment, which never gets a say about loopback."""
    if setting is not None:
        return setting or None
    if address.is_loopback or urllib.request.proxy_bypass(str(address)):
        return None
    known = urllib.request.getproxies()
    url = next((known[scheme] for scheme in ("wss", "https", "http", "all") if known.get(scheme)), None)
    if url is None:
        return None
    url = url if "://" in url else f"http://{url}"
    if not _is_proxy_url(url):
        raise SetupError(
            f"the proxy in the environment is not of the form {_FORM}. Set `proxy` to one, or to false."
        )
    return url


def without_password(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]

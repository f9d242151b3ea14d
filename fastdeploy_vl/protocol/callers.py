"""Tells who is calling: with which key, from which origin, and by which name for this server."""

import ipaddress
import json
import re
from collections.abc import Iterable, Sequence

from starlette.datastructures import Headers
from starlette.types import Scope

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.errors import ApiError

ALLOWED_HOSTS_VARIABLE = "FASTDEPLOY_VL_ALLOWED_HOSTS"
ALLOWED_ORIGINS_VARIABLE = "FASTDEPLOY_VL_ALLOWED_ORIGINS"

_ORIGIN = re.compile(r"\*|[a-z][a-z+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?")
_LOCALHOST = re.compile(r"([\w-]+\.)*localhost")
_HOST = re.compile(r"(?:[a-z][a-z+.-]*://)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?/?")
_WITH_DEFAULT_PORT = re.compile(r"^(http://.+):80$|^(https://.+):443$")


def bearer_token(scope: Scope) -> bytes:
    """Returns the token in the Authorization header. It is empty if there is no bearer token."""
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return b""
    return token.encode("latin-1").strip()


def origins_in(given: Iterable[str]) -> list[str]:
    """Returns the values of --allowed-origins in the form that browsers send."""
    entries: list[object] = []
    for text in given:
        entries.extend(_split_origins(text))

    origins = []
    for entry in entries:
        origin = str(entry).strip().lower().rstrip("/")
        if not origin:
            continue
        if not _ORIGIN.fullmatch(origin):
            raise InputError(
                f"an allowed origin must be * or like https://app.example.com, not {brief(origin)}"
            )
        origins.append(_WITH_DEFAULT_PORT.sub(r"\1\2", origin))
    return origins


def _split_origins(text: str) -> Sequence[object]:
    """Splits a list with commas, or a list in JSON as vLLM takes it."""
    if not text.lstrip().startswith("["):
        return text.split(",")
    try:
        entries: list[object] = json.loads(text)
    except ValueError as error:
        raise InputError(f"--allowed-origins is not valid JSON: {error}") from None
    return entries


class HostRule:
    """Rejects requests with a foreign Host or Origin, as a guard against DNS rebinding.

    Any web page can have its name resolve to loopback, and then read a server that asks for no key.
    """

    def __init__(
        self,
        bound: str,
        allowed: Iterable[str],
        *,
        has_key: bool,
        own_name: str = "",
        origins: Sequence[str] = (),
    ) -> None:
        """`own_name` is --host, and `bound` is its address. `allowed` is --allowed-hosts, maybe with commas.

        The rule applies to a server on loopback that has no API key, and to any that is given allowed hosts.
        The allowed host `*` turns it off.
        """
        self.origins = origins  # Pages of these origins may call this server.
        self._names: set[str] = set()
        for text in allowed:
            self._names.update(_host_name(name) for name in text.split(","))
        self._names.discard("")

        open_to_rebinding = _is_local(_host_name(bound)) and not has_key
        self._applies = "*" not in self._names and (open_to_rebinding or bool(self._names))
        self._names.add(_host_name(own_name or bound))

    def refusal(self, scope: Scope) -> ApiError | None:
        """Returns the error for a foreign request, or None if the request may pass."""
        if not self._applies or scope["type"] != "http":
            return None
        headers = Headers(scope=scope)
        host = _host_name(headers.get("host", "localhost"))
        # A bare address cannot be made to point elsewhere.
        host_is_address = _ip_address(host) is not None
        if not host_is_address and not self._is_allowed(host):
            return _foreign_error(host)

        origin = headers.get("origin", host)
        if origin in self.origins or "*" in self.origins:
            return None
        origin_name = _host_name(origin)
        # A page at another address than the Host's is still foreign.
        if self._is_allowed(origin_name) or (host_is_address and origin_name == host):
            return None
        return _foreign_error(origin_name)

    def _is_allowed(self, name: str) -> bool:
        return name in self._names or _is_local(name)


def _foreign_error(name: str) -> ApiError:
    message = (
        f"the Host or Origin {brief(name)} is foreign: if it is yours, add it to "
        "--allowed-hosts or --allowed-origins"
    )
    return ApiError(403, message, "host_not_allowed")


def _host_name(text: str) -> str:
    """Returns a host or an origin without its scheme, brackets, final dot and port."""
    text = text.strip().lower()
    match = _HOST.fullmatch(text)
    if match is None:
        return text
    return match["ipv6"] or match["name"]


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_local(name: str) -> bool:
    address = _ip_address(name)
    if address is not None:
        return address.is_loopback
    return _LOCALHOST.fullmatch(name) is not None

"""Who is calling: by which key, and by which name for this server."""

import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import Scope

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.errors import ApiError

ALLOWED_HOSTS_VARIABLE = "FASTDEPLOY_VL_ALLOWED_HOSTS"
_LOCALHOST = re.compile(r"([\w-]+\.)*localhost")
_NAME = re.compile(r"(?:[a-z][a-z+.-]*://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?/?")


def bearer_token(scope: Scope) -> bytes:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    return token.encode("latin-1").strip() if scheme.lower() == "bearer" else b""


class HostRule:
    """Any web page can have its name resolve to loopback, and then read a server that asks for no key."""

    def __init__(self, bound: str, allowed: Iterable[str], *, has_key: bool, own_name: str = "") -> None:
        """`bound` is the address of --host, `own_name`. Each of `allowed` may be a list with commas."""
        self._names = {_name_in(name) for listed in allowed for name in listed.split(",")} - {""}
        exposed = _is_local(_name_in(bound)) and not has_key
        self._applies = "*" not in self._names and (exposed or bool(self._names))
        self._names.add(_name_in(own_name or bound))

    def refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope) if self._applies and scope["type"] == "http" else Headers()
        host = _name_in(headers.get("host", "localhost"))
        # A bare address cannot be made to point elsewhere. A page at another one is still foreign.
        for name in {_name_in(headers.get("origin", host)), *([] if _address(host) else [host])}:
            if not (name in self._names or _is_local(name) or (name == host and _address(name))):
                complaint = f"the Host or Origin {brief(name)} is foreign: if it is yours, add it to"
                return ApiError(403, f"{complaint} --allowed-hosts", "host_not_allowed")
        return None


def _name_in(text: str) -> str:
    """Without a scheme, brackets, a final dot or a port."""
    text = text.strip().lower()
    return match[1] or match[2] if (match := _NAME.fullmatch(text)) else text


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_local(name: str) -> bool:
    return address.is_loopback if (address := _address(name)) else bool(_LOCALHOST.fullmatch(name))

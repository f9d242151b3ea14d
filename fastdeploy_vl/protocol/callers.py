"""Who is calling: by which key, and by which name for this server."""

import ipaddress
import json
import re
from collections.abc import Iterable, Sequence

from starlette.datastructures import Headers
from starlette.types import Scope

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.errors import ApiError

ALLOWED_HOSTS_VARIABLE, ALLOWED_ORIGINS_VARIABLE = (
    "FASTDEPLOY_VL_ALLOWED_HOSTS",
    "FASTDEPLOY_VL_ALLOWED_ORIGINS",
)
_ORIGIN = re.compile(r"\*|[a-z][a-z+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?")
_LOCALHOST = re.compile(r"([\w-]+\.)*localhost")
_NAME = re.compile(r"(?:[a-z][a-z+.-]*://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?/?")


def bearer_token(scope: Scope) -> bytes:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    return token.encode("latin-1").strip() if scheme.lower() == "bearer" else b""


def origins_in(given: Iterable[str]) -> list[str]:
    """As browsers send them. Each may be a list with commas, or in JSON as vLLM takes it."""
    try:
        lists = [json.loads(text) if text.lstrip().startswith("[") else text.split(",") for text in given]
    except ValueError as error:
        raise InputError(f"--allowed-origins is not valid JSON: {error}") from None
    origins = [
        origin for listed in lists for each in listed if (origin := str(each).strip().lower().rstrip("/"))
    ]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise InputError(
                f"an allowed origin must be * or like https://app.example.com, not {brief(origin)}"
            )
    return [re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins]


class HostRule:
    """Any web page can have its name resolve to loopback, and then read a server that asks for no key."""

    def __init__(
        self,
        bound: str,
        allowed: Iterable[str],
        *,
        has_key: bool,
        own_name: str = "",
        origins: Sequence[str] = (),
    ) -> None:
        """`bound` is the address of --host, `own_name`. Each of `allowed` may be a list with commas."""
        self.origins = origins  # whose pages may call this server
        self._names = {_name_in(name) for listed in allowed for name in listed.split(",")} - {""}
        exposed = _is_local(_name_in(bound)) and not has_key
        self._applies = "*" not in self._names and (exposed or bool(self._names))
        self._names.add(_name_in(own_name or bound))

    def refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope) if self._applies and scope["type"] == "http" else Headers()
        host = _name_in(headers.get("host", "localhost"))
        origin = headers.get("origin", host)
        origins = [] if origin in self.origins or "*" in self.origins else [_name_in(origin)]
        # A bare address cannot be made to point elsewhere. A page at another one is still foreign.
        for name in [*([] if _address(host) else [host]), *origins]:
            if not (name in self._names or _is_local(name) or (name == host and _address(name))):
                complaint = f"the Host or Origin {brief(name)} is foreign: if it is yours, add it to"
                return ApiError(403, f"{complaint} --allowed-hosts or --allowed-origins", "host_not_allowed")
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

"""Decides which of FastDeploy's own routes a client may reach. A route that is not named here is closed."""

import os

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.plugin.installation import CONTROL_ROUTES_VARIABLE
from fastdeploy_vl.protocol.errors import ApiError

# These change nothing.
_READ_ONLY = ("/health", "/ping", "/load", "/metrics", "/config-info", "/openapi.json", "/docs", "/redoc")
# These act on every client's requests.
_CONTROL = ("/v1/pause", "/v1/resume", "/v1/is_paused", "/v1/abort_requests")


def refusal(route: str) -> ApiError | None:
    """Gives the answer for a closed route. Several of those would stop the worker."""
    if route in _READ_ONLY:
        return None
    if route not in _CONTROL:
        return ApiError(404, f"this server has no {brief(route)}")
    if os.environ.get(CONTROL_ROUTES_VARIABLE) == "1":
        return None
    return ApiError(
        403, f"{route} needs a server that was started with --enable-control-routes", "route_closed"
    )

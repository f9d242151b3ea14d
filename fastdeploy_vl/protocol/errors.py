"""Gives failures the shape of OpenAI's errors."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from fastdeploy_vl.core.errors import FastDeployVLError, InputError

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A failure with its HTTP status, and with OpenAI's `code` and `param`."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Converts any error. An unexpected one is logged, and the client does not get its message."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(400, str(error), error.code)
        if isinstance(error, FastDeployVLError):
            return cls(500, str(error))
        logger.error("A request failed", exc_info=error)
        return cls(500, "the server failed; its log has the cause")

    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="backslashreplace").decode()
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))

"""Serves the web page's files. `static/page.js` says what each of them does."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fastdeploy_vl.protocol.limits import ServerLimits

_FOLDER = Path(__file__).with_name("static")
# The system's table of types is not used, since on some machines it calls JavaScript plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # This keeps any string from being assigned as markup.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes(limits: ServerLimits) -> list[Route]:
    """Gives a route for each file, so that no request's path reaches the file system."""
    routes = [_route(file.name, file.read_bytes()) for file in _FOLDER.iterdir() if file.suffix in _TYPES]
    # This script lets the page refuse a file that is too large before it loads the file.
    limits_script = f"export const MAX_BODY_BYTES = {limits.max_body_bytes};\n"
    return [*routes, _route("limits.js", limits_script.encode())]


def _route(name: str, content: bytes) -> Route:
    async def send(_request: Request) -> Response:
        return Response(content, media_type=_TYPES[Path(name).suffix], headers=_HEADERS)

    return Route("/" if name == "index.html" else f"/static/{name}", send)

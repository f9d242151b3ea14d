"""The web page's files."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("static")
# Not from the system's table, which on some machines calls JavaScript plain text.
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
    "require-trusted-types-for 'script'",  # so no string can be assigned as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[Route]:
    """One for each file, so no request's path reaches the file system."""
    return [_route(file) for file in _FOLDER.iterdir() if file.suffix in _TYPES]


def _route(file: Path) -> Route:
    content = file.read_bytes()

    async def send(_request: Request) -> Response:
        return Response(content, media_type=_TYPES[file.suffix], headers=_HEADERS)

    return Route("/" if file.name == "index.html" else f"/static/{file.name}", send)

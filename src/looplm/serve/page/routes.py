"""What the server does for the page: it sends the files in static/, and renders Markdown."""

from importlib import resources
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from starlette.concurrency import run_in_threadpool

from looplm.serve.load import Claim
from looplm.serve.page.markdown import to_html

MAX_MARKDOWN = 200_000  # characters; the page shows a longer answer as plain text

# Not from `mimetypes`, which on Windows asks the registry, and may be told that a script is plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # or an upgrade could mix old and new modules
}

_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in resources.files("looplm.serve.page").joinpath("static").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
OPEN_PATHS = frozenset(_FILES)

router = APIRouter(include_in_schema=False)


@router.post("/page/markdown")
async def _render(request: Request, text: Annotated[str, Body(embed=True, max_length=MAX_MARKDOWN)]) -> dict[str, str]:
    async with Claim.of(request.scope).turn():
        return {"html": await run_in_threadpool(to_html, text)}


def _send_file(request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(file.name).suffix])


for _path in _FILES:
    router.add_api_route(_path, _send_file)

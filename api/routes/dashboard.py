"""The dashboard's files. They hold no data, and so need no key."""

import functools
import hashlib
import json
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from core.spec.algorithms import JOB_KINDS

router = APIRouter(include_in_schema=False)
_FOLDER = Path(__file__).parents[1] / "dashboard"
# `mimetypes` depends on the machine's own tables, and browsers refuse a module of the wrong type.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/")
def show_dashboard(request: Request) -> Response:
    return _served((_FOLDER / "index.html").read_bytes(), ".html", request)


@router.get("/dashboard/lib/algorithms.js")
def get_algorithms(request: Request) -> Response:
    """Serves the algorithms' declarations as a module, so that the dashboard keeps no list."""
    declared = {
        name: {
            "title": kind.title or name.upper(),
            "trains": kind.trains,
            "makesModel": kind.makes_model,
            "comparesModels": kind.compares_models,
            "answersRows": kind.answers_rows,
            "mainData": kind.main_data,
            "head": getattr(kind, "head", None),
        }
        for name, kind in JOB_KINDS.items()
    }
    return _served(f"export const ALGORITHMS = {json.dumps(declared)};\n".encode(), ".js", request)


@router.get("/dashboard/{name:path}")
def get_dashboard_file(name: str, request: Request) -> Response:
    if name not in _names():
        raise HTTPException(404)
    return _served((_FOLDER / name).read_bytes(), Path(name).suffix, request)


@functools.cache
def _names() -> set[str]:
    files = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix() for path in files}


def _served(content: bytes, suffix: str, request: Request) -> Response:
    """Returns a file with its hash as the ETag, as an upgrade may keep a file's size and time."""
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=_TYPES[suffix], headers=headers)

"""The chat page: static files that need no build step, and load nothing from another site."""

from importlib.resources import files

from fastapi import Response

FILES = {
    "/": ("index.html", "text/html"),
    **{
        f"/page/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("app", "api", "images", "markdown", "storage", "view")
    },
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
}
"""Each path, with its file and media type."""
HEADERS = {
    # Even if a model's output got into the page as HTML, it could run and load nothing.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def response(path: str) -> Response:
    name, media_type = FILES[path]
    return Response(files(__name__).joinpath(name).read_bytes(), 200, HEADERS, media_type)

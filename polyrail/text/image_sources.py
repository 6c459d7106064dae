"""Gets an image's file from a data URL, a web address or a path."""

import binascii
import os
import time
from base64 import b64decode
from collections.abc import Collection
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from polyrail.errors import RequestError, first_line

MAX_IMAGE_BYTES = 20 * 2**20
DOWNLOAD_SECONDS = 15


class Allowed(NamedTuple):
    """What a server's clients may name. A program in Python may name anything."""

    hosts: Collection[str]
    folder: str | None


def read_image_file(source: object, allowed: Allowed | None = None) -> bytes:
    match source:
        case bytes() | bytearray():
            content = bytes(source)
        case str() if source[:5].lower() == "data:":
            content = _from_data_url(source)
        case str() if is_web_address(source):
            content = _download(source, allowed)
        case str() if source[:7].lower() == "file://":
            content = _read(Path(unquote(source[7:].removeprefix("localhost"))), allowed)
        case str() | os.PathLike():
            content = _read(Path(source), allowed)
        case _:
            raise RequestError(
                f"An image is a URL, a path, bytes or a Pillow image, not {source!r:.60}."
            )
    if len(content) > MAX_IMAGE_BYTES:
        raise _too_large()
    return content


def is_web_address(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def _too_large() -> RequestError:
    return RequestError(f"The image's file is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")


def _from_data_url(url: str) -> bytes:
    """The media type is not read, since clients often state the wrong one."""
    header, _, data = url.partition(",")
    if len(data) > 2 * MAX_IMAGE_BYTES:
        raise _too_large()
    if not header.lower().endswith(";base64"):
        raise RequestError("An image's data URL must start like data:image/png;base64, does.")
    try:
        return b64decode(f"{data}==")  # Some clients leave out the padding.
    except (binascii.Error, ValueError):
        raise RequestError("The image's data URL is not valid base64. Encode it again.") from None


def _read(path: Path, allowed: Allowed | None) -> bytes:
    shown = f"{str(path)!r:.100}"
    try:
        if allowed:
            folder = allowed.folder and Path(allowed.folder).resolve()
            if not (folder and (path := (folder / path).resolve()).is_relative_to(folder)):
                raise RequestError(
                    f"The server may not read {shown}. Send the image as a data URL, or start the "
                    "server with its folder as --allowed-image-folder."
                )
        if not path.is_file():  # A pipe or a device could be read for ever.
            raise RequestError(f"The image {shown} is neither a URL nor an existing file.")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except RequestError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "it is not a valid path"
        raise RequestError(f"The image {shown} cannot be read ({cause}).") from None


def _check_host(url: str, allowed: Allowed | None) -> None:
    if allowed is None:
        return
    parts = urlsplit(url)
    names = {parts.netloc.lower(), parts.hostname}
    if "@" in parts.netloc or not is_web_address(url) or names.isdisjoint(allowed.hosts):
        raise RequestError(
            f"The server may not fetch from {parts.netloc!r:.100}. Send the image as a data URL, "
            "or start the server with that host in --allowed-image-hosts."
        )


def _download(url: str, allowed: Allowed | None) -> bytes:
    class CheckedRedirects(HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> Request | None:
            response, target = arguments[1], arguments[-1]
            response.close()  # urllib would read all of its body, however large.
            _check_host(target, allowed)
            return super().redirect_request(*arguments)

    content, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    try:
        _check_host(url, allowed)
        request = Request(url, headers={"User-Agent": "polyrail"})
        with build_opener(CheckedRedirects).open(request, timeout=DOWNLOAD_SECONDS) as response:
            while len(content) <= MAX_IMAGE_BYTES and (piece := response.read1(2**16)):
                content += piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {DOWNLOAD_SECONDS} seconds")
    except RequestError:
        raise
    except (OSError, ValueError, HTTPException) as error:
        raise RequestError(f"The image cannot be fetched ({first_line(error)}).") from None
    return bytes(content)

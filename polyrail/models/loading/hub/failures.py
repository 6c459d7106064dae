"""Puts a hub's many ways to fail into one line each."""

import errno
import os
import re
from collections.abc import Iterator

from polyrail.errors import ModelError, first_line
from polyrail.models.loading.hub.repository import Repository

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_WRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def address(repository: Repository) -> str:
    return _without_password(repository.endpoint)


def not_cached(repository: Repository) -> ModelError:
    return ModelError(
        f"{repository.name!r} is not a folder, the cache {repository.cache} lacks all or part of "
        "it, and HF_HUB_OFFLINE forbids a download. Unset HF_HUB_OFFLINE, or give a local folder."
    )


def listing_failed(repository: Repository, error: Exception) -> ModelError:
    return _refusal(repository, error) or ModelError(
        f"Cannot reach {address(repository)} ({_reason(error)}), and {repository.name!r} is "
        f"neither a folder nor whole in the cache. You can {repository.other_routes}, give a "
        f"local folder, or copy a filled cache to {repository.cache} and set HF_HUB_OFFLINE=1."
    )


def download_failed(repository: Repository, file: str, error: Exception) -> ModelError:
    # By text, because native downloaders pass the system's error on without its number.
    causes = " ".join(map(str, _causes(error)))
    for code in (*NO_ROOM, *NOT_WRITABLE):
        if os.strerror(code) in causes:
            cure = "Free some disk space" if code in NO_ROOM else "Make it a writable folder"
            return ModelError(
                f"Cannot write {file} to the cache {repository.cache} ({os.strerror(code)}). "
                f"{cure}, or move the cache with {repository.cache_variable}."
            )
    if repository.status(error) != 404 and (refusal := _refusal(repository, error)):
        return refusal
    return ModelError(
        f"The download of {file} for {repository.name!r} from {address(repository)} failed "
        f"({_reason(error)}). Run again; finished files are kept. Or else "
        f"{repository.other_routes}, give a local folder, or set HF_HUB_OFFLINE=1 to use an "
        "earlier download."
    )


def _refusal(repository: Repository, error: Exception) -> ModelError | None:
    statuses = (repository.status(cause) for cause in _causes(error))
    status = next((status for status in statuses if status in (401, 403, 404)), None)
    if status is None:
        return None
    # Hubs hide private models by answering for them as for unknown ones.
    return ModelError(
        f"{repository.name!r} is not a folder, and on {address(repository)} it is unknown, private "
        f"or gated (HTTP {status}). Check the spelling; if the model is restricted, ask for access "
        f"on its page and log in with {repository.login}."
    )


def _causes(error: BaseException | None) -> Iterator[Exception]:
    while isinstance(error, Exception):
        yield error
        error = error.__cause__


def _reason(error: Exception) -> str:
    """The innermost cause, which says what happened rather than what the library gave up on."""
    *_, cause = _causes(error)
    return _without_password(first_line(cause)).rstrip(".")


def _without_password(text: str) -> str:
    """A mirror's address may hold one."""
    return re.sub(r"//[^/ ]*@", "//", text)

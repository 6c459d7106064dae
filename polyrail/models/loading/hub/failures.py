"""Turns a hub client's exceptions into one-line errors that say what the user can do."""

import errno
import os
from collections.abc import Iterator

from polyrail.errors import ModelError, first_line
from polyrail.models.loading.hub.repository import Repository, without_password

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_WRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def not_cached(repository: Repository) -> ModelError:
    return ModelError(
        f"{repository.label!r} is not a folder, the cache {repository.cache} lacks all or part of "
        "it, and HF_HUB_OFFLINE forbids a download. Unset HF_HUB_OFFLINE, or give a local folder."
    )


def listing_failed(repository: Repository, error: Exception) -> ModelError:
    if denied := _access_denied(repository, error):
        return denied
    if repository.http_status(error) == 429:
        return ModelError(
            f"{repository.address} is limiting your requests (HTTP 429), and {repository.label!r} "
            f"is not complete in the cache. Try again later, or log in with {repository.login}."
        )
    return ModelError(
        f"Cannot reach {repository.address} ({_reason(error)}), and {repository.label!r} is "
        f"neither a folder nor complete in the cache. You can {repository.alternatives}, give a "
        f"local folder, or copy a filled cache to {repository.cache} and set HF_HUB_OFFLINE=1."
    )


def download_failed(repository: Repository, file: str, error: Exception) -> ModelError:
    # Match on the text, because native downloaders report a system error without its errno.
    causes = " ".join(map(str, _causes(error)))
    for code in (*NO_ROOM, *NOT_WRITABLE):
        if os.strerror(code) in causes:
            advice = "Free some disk space" if code in NO_ROOM else "Make it a writable folder"
            return ModelError(
                f"Cannot write {file} to the cache {repository.cache} ({os.strerror(code)}). "
                f"{advice}, or move the cache with {repository.cache_variable}."
            )
    if repository.http_status(error) != 404 and (denied := _access_denied(repository, error)):
        return denied
    return ModelError(
        f"The download of {file} for {repository.label!r} from {repository.address} failed "
        f"({_reason(error)}). Run again; finished files are kept. Or else "
        f"{repository.alternatives}, give a local folder, or set HF_HUB_OFFLINE=1 to use an "
        "earlier download."
    )


def _access_denied(repository: Repository, error: Exception) -> ModelError | None:
    statuses = (repository.http_status(cause) for cause in _causes(error))
    status = next((status for status in statuses if status in (401, 403, 404)), None)
    if status is None:
        return None
    # A hub answers for a private model as it does for an unknown one, so either may be the cause.
    spelling = "the name and the revision" if repository.revision else "the spelling"
    return ModelError(
        f"{repository.label!r} is not a folder, and on {repository.address} it is unknown, private "
        f"or gated (HTTP {status}). Check {spelling}; if the model is restricted, ask for access "
        f"on its page and log in with {repository.login}."
    )


def _causes(error: BaseException | None) -> Iterator[Exception]:
    while isinstance(error, Exception):
        yield error
        error = error.__cause__


def _reason(error: Exception) -> str:
    """The innermost cause, which says what happened rather than what the library gave up on."""
    *_, cause = _causes(error)
    return without_password(first_line(cause)).rstrip(".")

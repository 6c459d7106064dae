"""The syntax of a hub name: `owner/model`, optionally followed by `@revision`."""

import re

from polyrail.errors import OptionError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@.*)?")
GGUF_CHOICE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+)|/([^@]+\.gguf))(@.*)?", re.IGNORECASE)
# The caches use a revision as a relative path, so no part of it may start with a dot.
REVISION = re.compile(r"[^\s/\\.][^\s/\\]*(/[^\s/\\.][^\s/\\]*)*")


def split_gguf_choice(name: str) -> tuple[str, str | None]:
    """Splits `owner/model:Q4_K_M` or `owner/model/a.gguf` into a hub name and the rest."""
    if found := GGUF_CHOICE.fullmatch(name):
        return found[1] + (found[4] or ""), found[2] or found[3]
    return name, None


def split_revision(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """Splits a hub name into its repository and revision. `revision` is the separate option."""
    repository, at, in_name = name.partition("@")
    if at and revision not in (None, in_name):
        raise OptionError(
            f"{name!r} names the revision {in_name!r}, but the revision option is {revision!r}. "
            "Give only one of them."
        )
    revision = in_name if at else revision
    if revision is not None and not (revision.isprintable() and REVISION.fullmatch(revision)):
        raise OptionError(
            f"{revision!r:.60} is not a valid revision of {repository!r}. "
            "Give a branch, a tag or a commit hash."
        )
    return repository, revision

"""Files from the Hugging Face hub, all from one commit of their repository.

What is cached is used without asking the hub: nothing can change under a run, and nodes may be offline.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxgpt.util.paths import expand_home

logger = logging.getLogger(__name__)

_WORD = r"\w[^\s/\\:@*?]*"
_NAME = re.compile(rf"\w[\w.-]*(/\w[\w.-]*)?(@{_WORD}(/{_WORD})*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FULL_NAMES = {"gpt2": "openai-community/gpt2"}
# The cache's notes of files that a commit lacks. Ours stand apart, so that a mirror's word never binds transformers.
_THEIR_NOTES, _OUR_NOTES = ".no_exist", ".no_exist_jaxgpt"


class HubError(Exception):
    """A file could not be had. The text gives the cause and the fix, to stand inside a sentence."""


class HubOutOfReachError(HubError):
    """Offline mode is on, or this machine can't connect to the hub."""


def is_hub_name(name: str) -> bool:
    """Whether it has the form `name` or `owner/name`, with or without `@revision`."""
    return _NAME.fullmatch(name) is not None


def find_on_hub(name: str, *files: str, required: bool = False) -> Path | None:
    """One of these files that the repository has: the first that is cached, or else the first on the hub.

    Offline, the cache may not say whether there is such a file. That is a warning, or an error if one is `required`.
    """
    return _named(name).find(files, required)


def commit_of(name: str) -> str | None:
    """The commit that this process reads a hub name's files from, once it has one. None for a path."""
    return _named(name).commit if is_hub_name(name) and not Path(name).exists() else None


class _Snapshot:
    """One commit of a repository: the one that the cache has for a revision, or else the one that the hub names."""

    def __init__(self, cache: Path, repository: str, revision: str) -> None:
        self._cache, self._repository, self._revision = cache, repository, revision
        self.commit = revision if _COMMIT.fullmatch(revision) else _cached_commit(self._folder, revision)
        self._may_be_behind = self.commit not in (None, revision)
        self._is_served = False  # the hub has answered for this commit, so its 404s are about files
        self._unsure: set[str] = set()  # the files that got a 404 before that
        self._assumed_missing: set[str] = set()

    @property
    def _folder(self) -> Path:
        return self._cache / "--".join(["models", *self._repository.split("/")])

    @property
    def is_cached(self) -> bool:
        return bool(self._cached_files())

    def find(self, files: tuple[str, ...], required: bool) -> Path | None:
        self.commit = self.commit or _cached_commit(self._folder, self._revision)
        if self.commit and (cached := [path for file in files if (path := self._path(file)).is_file()]):
            return cached[0]
        for file in (file for file in files if self._has(file) is not False):
            if self._assumed_missing and self._may_assume_missing(file, required):  # the hub was tried already
                self._assume_missing(file)
                continue
            try:
                if fetched := self._download(file):
                    return fetched
            except HubOutOfReachError:
                if not self._may_assume_missing(file, required):
                    raise
                self._assume_missing(file)
        if required and not self.is_cached and not self._is_served:
            raise HubError(f"the hub has no such repository, revision or file: check all of {self._name}")
        if required and self._may_be_behind:
            logger.warning("%s is cached at commit %s. For its newest, run %s.", self._name, self.commit, self._update)
        return None

    def _has(self, file: str) -> bool | None:
        """Whether the commit has a file that is not cached, as far as that is known without asking."""
        import huggingface_hub
        from huggingface_hub import errors

        if not self.commit:
            return None
        if self._path(file).is_symlink():  # its content was cleared away
            return True
        if any(self._path(file, notes).exists() for notes in (_THEIR_NOTES, _OUR_NOTES)):
            return False
        if hasattr(huggingface_hub, "get_cached_repo_tree"):  # the listing that a newer snapshot_download keeps
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                tree = huggingface_hub.get_cached_repo_tree(self._repository, revision=self.commit)
                return any(entry.path == file for entry in tree)
        return None

    def _may_assume_missing(self, file: str, required: bool) -> bool:
        return not required and self.is_cached and self._has(file) is None

    def _assume_missing(self, file: str) -> None:
        if file not in self._assumed_missing:
            self._assumed_missing.add(file)
            logger.warning(
                "Offline, the cache can't tell whether %s has a %s, so it is taken to have none. To be sure, open it "
                "once with the hub in reach.",
                *(self._name, file),
            )

    def _download(self, file: str) -> Path | None:
        import huggingface_hub

        revision, path = self.commit or self._revision, None
        try:
            path = Path(huggingface_hub.hf_hub_download(self._repository, file, revision=revision))
            commit: str | None = path.parents[file.count("/")].name
        except Exception as error:  # of the library, its HTTP client, or its Rust downloader
            if not _says_no_file(error):
                raise self._explain(error) from error
            commit = _response(error).headers.get("X-Repo-Commit")
            if not commit:
                self._check_served()
        if commit:
            if self.commit not in (None, commit):
                raise HubError(f"commit {self.commit} was asked for and {commit} given: check HF_ENDPOINT")
            self.commit, self._is_served = commit, True
        if path is None:
            self._note_missing(file)
        while self._is_served and self._unsure:  # so that the cache knows, next time
            self._download(self._unsure.pop())
        return path

    def _check_served(self) -> None:
        """A mirror gives one bare 404 for an unknown file and an unknown commit. A cached file tells them apart."""
        import huggingface_hub

        if self._is_served or not self.is_cached:
            return
        for file in self._cached_files():
            try:
                url = huggingface_hub.hf_hub_url(self._repository, file, revision=self.commit)
                huggingface_hub.get_hf_file_metadata(url)
            except Exception as error:
                if not _says_no_file(error):
                    raise self._explain(error) from error
            else:
                self._is_served = True
                return
        raise self._unknown_revision()

    def _note_missing(self, file: str) -> None:
        if not self._is_served:
            self._unsure.add(file)
            return
        note = self._path(file, _OUR_NOTES)
        with contextlib.suppress(OSError):  # a cache may be read-only
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()

    def _path(self, file: str, part: str = "snapshots") -> Path:
        return self._folder / part / str(self.commit) / file

    def _cached_files(self) -> list[str]:
        return sorted(path.name for path in self._path("").glob("*") if path.is_file()) if self.commit else []

    @property
    def _name(self) -> str:
        return self._repository if self._revision == "main" else f"{self._repository}@{self._revision}"

    @property
    def _update(self) -> str:
        return f"`hf download {self._repository} --revision {self._revision}`"

    def _unknown_revision(self) -> HubError:
        if not self._may_be_behind:
            return HubError(f"it has no revision {self._revision}: give one of its branches, tags or commits after @")
        return HubError(f"it is partly cached at commit {self.commit}, which the hub no longer has: run {self._update}")

    def _explain(self, error: Exception) -> HubError:
        from huggingface_hub import constants, errors

        if cause := next(filter(_is_offline, _causes(error)), None):
            is_asked = isinstance(cause, errors.OfflineModeIsEnabled)
            why = "HF_HUB_OFFLINE is set" if is_asked else f"{constants.ENDPOINT} is out of reach, {cause}"
            others = sorted({path.name for path in self._folder.glob("snapshots/*")} - {self.commit})
            return HubOutOfReachError(
                f"it is not cached, and {why}: fill the cache with {self._update} where the hub is in reach"
                + (f", or name another cached commit, such as {self._repository}@{others[0]}" if others else "")
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return self._unknown_revision()
        if (response := _response(error)) is not None and response.is_error:
            return HubError(_refusal(response))
        if isinstance(error, errors.HFValidationError):
            return HubError("no repository can have that name: check it")
        if isinstance(error, OSError) and error.strerror:
            return HubError(f"the cache {self._cache} can't be written, {error.strerror}: free it, or set HF_HOME")
        cause = (error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None) or error
        return HubError(
            f"{constants.ENDPOINT} gave no usable answer, {type(cause).__name__}: {str(cause).rstrip('.')}; try again, "
            "or set HF_HUB_OFFLINE=1 to use only the cache"
        )


def _named(name: str) -> _Snapshot:
    from huggingface_hub import constants

    repository, _, revision = name.partition("@")
    return _snapshot(expand_home(constants.HF_HUB_CACHE), repository, revision or "main")


@functools.cache
def _snapshot(cache: Path, repository: str, revision: str) -> _Snapshot:
    """One for the life of the process, since another program may move the cache's branch while a model is open."""
    given = _Snapshot(cache, repository, revision)
    if repository not in _FULL_NAMES:
        return given
    full = _snapshot(cache, _FULL_NAMES[repository], revision)
    return given if given.is_cached and not full.is_cached else full  # transformers caches it as it was typed


def _cached_commit(folder: Path, revision: str) -> str | None:
    ref = folder / "refs" / revision
    match = _COMMIT.search(ref.read_text(errors="replace")) if ref.is_file() else None
    return match[0] if match else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _response(error: Exception) -> Any:
    """The hub's answer, if it gave one. The library reports most refusals as a file that is not cached."""
    return getattr(error, "response", getattr(error.__cause__, "response", None))


def _says_no_file(error: Exception) -> bool:
    """A 404 to the question whether there is such a file, and not about the repository, nor part of a download."""
    return (
        (response := _response(error)) is not None
        and (response.request.method, response.status_code) == ("HEAD", 404)
        and response.headers.get("X-Error-Code", "EntryNotFound") == "EntryNotFound"
    )


def _is_offline(cause: BaseException) -> bool:
    """No connection was made. These are known by name, since the library has changed its HTTP client."""
    return type(cause).__name__ in ("OfflineModeIsEnabled", "ConnectError", "ConnectTimeout")


def _refusal(response: Any) -> str:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if code == "GatedRepo":
        advice = "it is gated, so accept its terms on its page, and run `hf auth login` or set HF_TOKEN"
    elif code == "RepoNotFound" or status == 401:
        advice = (
            "there is no such repository, or it is private, so check the name, and your token with `hf auth whoami`"
        )
    elif status == 403:
        advice = "access is forbidden, so check the name, and that your token and any mirror or proxy allow it"
    elif status == 429:
        advice = "the rate limit is reached, so wait and try again, or run `hf auth login` for a higher one"
    else:
        advice = "the hub failed, so try again later, or set HF_HUB_OFFLINE=1 to use only the cache"
    return f"HTTP {status}: {advice}"

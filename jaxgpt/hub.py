"""Files from the Hugging Face hub."""

import re
from pathlib import Path

_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?")


class HubError(Exception):
    """The hub refused. The text is the cause, in a word or two."""


class HubOutOfReachError(HubError):
    pass


def is_hub_name(name: str) -> bool:
    """Whether it has the form `name` or `owner/name`, with or without `@revision`."""
    return _NAME.fullmatch(name) is not None


def find_on_hub(name: str, *files: str) -> Path | None:
    """The first of these files that the repository has.

    What is cached is used without asking the hub: nothing can change under a run, and nodes may be offline.
    """
    import huggingface_hub
    from huggingface_hub import errors

    repository, answered = "openai-community/gpt2" if name == "gpt2" else name, True
    try:
        known = {file: huggingface_hub.try_to_load_from_cache(repository, file) for file in files}
        if cached := [path for path in known.values() if isinstance(path, str)]:
            return Path(cached[0])
        for file in (file for file in files if known[file] is None):
            try:
                return Path(huggingface_hub.hf_hub_download(repository, file))
            except errors.LocalEntryNotFoundError as error:
                # A mirror of the hub answers with a bare 404, which the library reports as being offline.
                answered &= getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
            except errors.EntryNotFoundError:
                continue
    except Exception as error:
        raise HubError(type(error).__name__) from error
    if not answered:
        raise HubOutOfReachError("no answer")
    return None

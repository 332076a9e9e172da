"""Where jaxgpt writes."""

import os
from pathlib import Path

from jaxgpt.errors import UserError


def user_cache() -> Path:
    """For what can always be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxgpt"


def local_path(given: str | os.PathLike[str], name: str) -> Path:
    """A place to write to. `Path` alone would take a URL for a folder named `gs:`, and no text for the current one."""
    text = os.fspath(given)
    if not text or "://" in text:
        raise UserError(f"{name} must be a path on a local or mounted filesystem, not {text!r}.")
    return Path(text).expanduser()

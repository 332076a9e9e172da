"""status.json, from which a wrapper can tell whether a run goes on, and how it ended."""

import datetime
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from jaxgpt.checkpoint.format import saved_steps
from jaxgpt.cluster import processes
from jaxgpt.config.load import WORKDIR_FORMAT
from jaxgpt.errors import UserError


class Status:
    """Says `running` once it is entered, and `failed` if an exception leaves it. Process 0 alone writes."""

    def __init__(self, workdir: Path | None) -> None:
        self._workdir = workdir if processes.rank() == 0 else None
        self.step: int | None = None
        self.last_step: int | None = None

    def __enter__(self) -> Self:
        self.write("running")
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.fail(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")

    def fail(self, cause: str) -> None:
        self.write("failed", cause.removesuffix(": "))
        self._workdir = None  # what goes wrong next only follows from this

    def write(self, status: str, cause: str | None = None) -> None:
        """Never raises: a report on a run must not end it, or hide why it ended."""
        if (workdir := self._workdir) is None:
            return
        saved = None
        with suppress(OSError):
            saved = max(saved_steps(workdir / "checkpoints"), default=None)
        content: dict[str, Any] = {
            "format": WORKDIR_FORMAT,
            "status": status,
            "cause": cause,
            "step": (saved or 0) if self.step is None else self.step,
            "last_step": self.last_step,
            "checkpoint_step": saved,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        }
        text = json.dumps(content, indent=2) + "\n"
        file, draft = workdir / "status.json", workdir / "status.json.partial"
        try:
            draft.write_text(text)
            draft.replace(file)
        except OSError:
            with suppress(OSError):  # a full disk still has the old file's block
                file.write_text(text)

"""Where metrics are kept: metrics.jsonl, TensorBoard, and Weights & Biases."""

import json
import logging
import math
import mmap
import os
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

from jaxgpt.config import Config
from jaxgpt.errors import import_extra

logger = logging.getLogger(__name__)

Record = dict[str, Any]


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...


class MetricsFile:
    """A JSON object a line. Opening it drops the lines past `step`, which the run is about to write again."""

    def __init__(self, path: Path, step: int) -> None:
        self._file = path.open("ab+", buffering=0)
        self.last_record = self._rewind(step)

    def write(self, record: Record) -> None:
        # JSON has no NaN or infinity.
        finite = {name: value if math.isfinite(value) else None for name, value in record.items()}
        line = f"{json.dumps(finite)}\n".encode()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._file.name) from None

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _rewind(self, step: int) -> Record:
        end = size = self._file.seek(0, os.SEEK_END)
        if size == 0:
            return {}
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if (record := parse_record(text[start:end])) and record["step"] <= step:
                    break
                end, record = start, {}
        if end == 0 and step == 0:
            logger.warning("%s starts again: none of the steps in it was saved.", self._file.name)
        self._file.truncate(end)
        return record


class TensorBoard:
    """Writes in the calling thread: the library's own thread dies on a full disk, and then blocks the run."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        self._event = event_pb2.Event
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._writer = RecordWriter((folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}").open("wb"))
        self._put(file_version="brain.Event:2")
        # Tells TensorBoard to forget what an earlier start wrote past this step.
        self._put(step=step + 1, session_log={"status": event_pb2.SessionLog.START})

    def write(self, record: Record) -> None:
        values = [
            {"tag": name.replace("time_", "time/", 1), "simple_value": float(value)}
            for name, value in record.items()
            if name != "step"
        ]
        self._put(step=record["step"], summary={"value": values})

    def _put(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """One W&B run for each workdir, however often it is resumed."""

    def __init__(self, config: Config, workdir: Path | None) -> None:
        wandb = import_extra("wandb", "wandb", "log.wandb_project")
        identity = uuid.uuid4().hex
        if workdir is not None:
            kept = workdir / "wandb_id"
            identity = (kept.exists() and kept.read_text().strip()) or identity
            kept.write_text(identity)
        self._run = wandb.init(
            project=config.log.wandb_project,
            name=workdir.resolve().name if workdir else config.name,
            id=identity,
            resume="allow",
            dir=workdir,
            config=config.to_dict(),
        )

    def write(self, record: Record) -> None:
        self._run.log({name: value for name, value in record.items() if name != "step"}, step=record["step"])

    def close(self) -> None:
        self._run.finish()


def parse_record(line: bytes) -> Record:
    """A line of metrics.jsonl; empty for one that a crash tore, or that is still being written."""
    try:
        record = json.loads(line) if line.endswith(b"\n") else {}
    except ValueError:
        return {}
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else {}

"""The config of a start, which may be the one that its workdir keeps."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgpt.checkpoint_files import saved_steps
from jaxgpt.config import SETTINGS, Config, load_config
from jaxgpt.config.load import preset_names
from jaxgpt.config.schema import merge
from jaxgpt.json_files import read_json_object

if TYPE_CHECKING:
    from ml_collections import ConfigDict

logger = logging.getLogger(__name__)

# Each lets one start depart from the checkpoint. Kept, it would hide the next mistake, or reset Adam again.
_ONE_OFF = ("checkpoint.scheduler", "checkpoint.resume_from", "checkpoint.load_optimizer", "data.allow_new_order")


def run_named_by(source: "str | Path | ConfigDict") -> Path | None:
    """The workdir, if this config is one or is the config.json of one."""
    if not isinstance(source, str | Path) or str(source) in preset_names():
        return None
    path = Path(source).expanduser()
    folder = path.parent if path.name == "config.json" else path
    return folder if (folder / "config.json").is_file() and (folder / "tokenizer").is_dir() else None


def config_for(workdir: Path, source: "str | Path | ConfigDict", flags: Mapping[str, Any]) -> Config:
    """With the workdir itself as the source, as if its latest command were given again with these flags added."""
    if (run := run_named_by(source)) is None or run.resolve() != workdir.resolve():
        return load_config(source, flags)
    file = workdir / "config.json"
    logger.info("Using the run's own settings, in %s.", file)
    latest, steps = load_config(file), saved_steps(workdir / "checkpoints")
    again = {key: latest[key] for key in read_json_object(file).get("flags", ())}
    if "parallel.strategy" in flags:
        again = {key: value for key, value in again.items() if not key.startswith("parallel.")}
    if steps:
        again |= {key: SETTINGS[key].default for key in _ONE_OFF}
        if (latest.train.exit_at_iter or 0) <= max(steps):
            again["train.exit_at_iter"] = None
    return load_config(file, merge(again, flags))

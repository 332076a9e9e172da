"""Where a run starts: from its own checkpoint, another run's, a model's weights, or a seed."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxgpt.checkpoint_files import SavedCheckpoint, checkpoint_folders, find_checkpoint, open_checkpoint
from jaxgpt.compat.strategy_files import load_strategy
from jaxgpt.config import Config, ModelConfig
from jaxgpt.data.run_data import RunData
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.job import vocabulary
from jaxgpt.train import cluster, resume
from jaxgpt.train.checkpoint import newest_whole
from jaxgpt.train.course import Course, Progress

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    config: Config
    """With the architecture, tokenizer and vocabulary settled."""
    tokenizer: Tokenizer
    checkpoint: SavedCheckpoint | None = None
    with_optimizer: bool = False
    own_step: int = 0
    """The checkpoint's step, if it is the workdir's own. Metrics past this step are not the run's any more."""
    damaged: tuple[Path, ...] = ()
    """The workdir's checkpoints that are newer than `checkpoint`, and not whole."""
    weights: Callable[[Any], Any] | None = None
    """For `checkpoint.init_from`: gives the parameters, sharded as its argument says."""

    def progress(self) -> Progress:
        return Progress(**self.checkpoint.description["progress"]) if self.checkpoint else Progress()

    def open_data(self, config: Config) -> tuple[Course, RunData]:
        """`config` is this start's, with the batch size that the strategy settled."""
        progress = self.progress()
        if self.checkpoint:
            config = vocabulary.for_data(config, self.checkpoint)
        course = Course(config, progress)
        pinned = self.checkpoint.data_order if self.checkpoint else None
        return course, RunData(config, *course.split_sizes(), pinned, progress.consumed_samples)


def find_start(config: Config, workdir: Path | None, verify: bool = True) -> Start:
    """Only reads. Every process calls it; `verify` has them check every byte of the checkpoint."""
    asked = config.checkpoint
    own = cluster.from_first(lambda: [str(folder) for folder in checkpoint_folders(workdir)] if workdir else [])
    folders = [Path(folder) for folder in own]
    if asked.resume_from and not own and not (folders := checkpoint_folders(asked.resume_from)):
        find_checkpoint(asked.resume_from)  # says so, if it is a run with nothing saved
        raise UserError(
            f"checkpoint.resume_from={asked.resume_from} is neither a workdir nor a checkpoint. Check the path. "
            "For a Hugging Face model, use checkpoint.init_from."
        )
    if not asked.load_optimizer and not asked.resume_from:
        logger.warning("checkpoint.load_optimizer=False has no effect without checkpoint.resume_from.")
    if not folders:
        return _from_model(config, asked.init_from) if asked.init_from else Start(*vocabulary.from_config(config))

    saved, damaged = newest_whole(folders) if verify else (open_checkpoint(folders[0]), [])
    source = asked.resume_from or asked.init_from
    superseded = bool(own and source and workdir and Path(source).expanduser().resolve() != workdir.resolve())
    if superseded:
        key = "resume_from" if asked.resume_from else "init_from"
        logger.info("The workdir has a checkpoint, so checkpoint.%s=%s no longer applies.", key, source)
    if asked.init_from:
        config = _adopt(config, saved.model, saved.path)
    config, tokenizer = vocabulary.from_checkpoint(config, saved)
    resume.check_same_model(config, saved)
    start = Start(config, tokenizer, saved, with_optimizer=asked.load_optimizer or superseded or not asked.resume_from)
    return dataclasses.replace(start, own_step=saved.step, damaged=tuple(damaged)) if own else start


def open_run_data(config: Config, workdir: Path | None = None) -> RunData:
    """The samples that `train` would read with this config in this workdir, numbered by their place in the order."""
    start = find_start(config, workdir, verify=False)
    config = start.config
    if workdir is None and config.parallel.strategy not in (None, "auto"):  # the file states the batch size
        config, _ = load_strategy(config, jax.device_count())
    return start.open_data(config)[1]


def _from_model(config: Config, name: str) -> Start:
    from jaxgpt.compat.models import open_model

    model = open_model(name)
    return Start(*vocabulary.from_model(_adopt(config, model.config, name), model, name), weights=model.weights)


def _adopt(config: Config, model: ModelConfig, source: str | Path) -> Config:
    """The config with a model's architecture in place of the preset's."""
    theirs = resume.architecture(model)
    flagged = [key for key in theirs if key in config.flags and config.stated.get(key) is not None]
    length = config.model.seq_length
    if model.position_embedding_type == "rope":
        if "model.seq_length" in config.flags:
            theirs["model.max_position_embeddings"] = max(length, model.max_position_embeddings)
        theirs |= {key: config[key] for key in resume.ROPE_CONTEXT if key in flagged}
    clashes = [
        f"{key}={config[key]} (it has {theirs[key]})"
        for key in flagged
        if config[key] != theirs[key] and (key, config[key]) != ("model.vocab_size", 0)
    ]
    longest = theirs["model.max_position_embeddings"]
    if length > longest and "model.seq_length" in config.flags:
        clashes.append(f"model.seq_length={length} (its context is {longest})")
    if clashes:
        raise UserError(
            f"checkpoint.init_from brings the architecture of {source}, and flags contradict it: "
            f"{'; '.join(clashes)}. Drop those flags."
        )
    return config.override(theirs | {"model.seq_length": min(length, longest)})

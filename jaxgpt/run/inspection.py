"""From a step of a run to its samples, the documents that they hold, and their losses."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgpt.checkpoint.format import SavedCheckpoint, checkpoint_folders
from jaxgpt.config import Config
from jaxgpt.data import marks
from jaxgpt.data.samples import Samples
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network
from jaxgpt.inference.score import token_losses
from jaxgpt.model.documents import documents_and_positions
from jaxgpt.run.history import History
from jaxgpt.run.start import look_at_run

logger = logging.getLogger(__name__)

_EXCERPT_TOKENS = 48
_MASKS = ("chat", "eod_mask_loss", "reset_attention_mask", "reset_position_ids")


class RunSamples:
    """What a run has read and will read, in the workdir's order if it has one."""

    def __init__(self, config: Config, workdir: Path | None) -> None:
        start, remaining, self.data = look_at_run(config, workdir)
        self.config, self._history = (
            start.config,
            History.of(start.checkpoint, start.config, remaining, self.data.order),
        )
        self._last_step = remaining.last_step

    def of_step(self, step: int) -> tuple[Samples, np.ndarray]:
        """The samples of its phase, and its positions among them."""
        if not 1 <= step <= self._last_step:
            raise UserError(f"This run has steps 1 to {self._last_step}, and no step {step}.")
        positions = self._history.positions(step)
        return self.data.holding(int(positions[0])), positions

    def losses(self, step: int, network: Network, batch_tokens: int | None) -> list[dict[str, Any]]:
        """Each sample of a step, with the masks that it was trained under, and no dropout."""
        (samples, positions), tokenizer = self.of_step(step), self.data.tokenizer
        masks = {name: self._history.value_at(step, f"data.{name}", self.config[f"data.{name}"]) for name in _MASKS}
        data = dataclasses.replace(self.config.data, **masks)
        rows = samples.read(positions)
        is_scored = marks.scored(rows, tokenizer.eod if data.eod_mask_loss else None)
        documents, places = documents_and_positions(jnp.asarray(rows[:, :-1]), data, tokenizer.eod or 0)
        losses = token_losses(network, marks.ids_of(rows), documents, places, batch_tokens)

        def summary(row: int, start: int, stop: int) -> dict[str, Any]:
            """A token's loss is that of predicting it, so the row's first has none."""
            span = slice(max(start - 1, 0), stop - 1)
            own = losses[row, span][is_scored[row, span]]
            return {"tokens": len(own), "loss": float(own.mean(dtype=np.float64)) if len(own) else None}

        def described(row: int, position: int) -> dict[str, Any]:
            source, pieces = samples.origin(position)
            stops = [start for start, _ in pieces[1:]] + [rows.shape[1]]
            held = [
                {"document": place, **summary(row, start, stop), "text": excerpt(row, start, stop)}
                for (start, place), stop in zip(pieces, stops, strict=True)
            ]
            return {"sample": position, "source": source, **summary(row, 0, rows.shape[1]), "documents": held}

        def excerpt(row: int, start: int, stop: int) -> str:
            return tokenizer.decode(marks.ids_of(rows[row, start : min(stop, start + _EXCERPT_TOKENS)]))

        return [described(row, position) for row, position in enumerate(positions.tolist())]


def checkpoint_for(workdir: Path, step: int, seq_length: int) -> Path:
    """The nearest before the step that can read its samples, or else the nearest after."""
    nearest = sorted(checkpoint_folders(workdir), key=lambda at: (int(at.name) >= step, abs(int(at.name) - step)))
    for folder in nearest:
        if SavedCheckpoint(folder).model.max_position_embeddings >= seq_length:
            if int(folder.name) >= step:
                logger.warning("No checkpoint from before step %d can score it. This one has trained on it.", step)
            return folder
    raise UserError(f"{workdir} has no checkpoint that can score samples of {seq_length} tokens. Give a --model.")

"""Each of our parameters as a family's tensors, in both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgpt.compat.huggingface.families import GPT2, NEOX, Family
from jaxgpt.config import ModelConfig
from jaxgpt.model.gpt import Gpt


@dataclass(frozen=True)
class Parameter:
    family: Family
    model: ModelConfig
    path: tuple[str, ...]
    shape: tuple[int, ...]
    """In the logical tree, so with the layers first."""

    @property
    def is_stacked(self) -> bool:
        return self.path[0] == "layers"

    def names(self, layer: int = 0) -> list[str]:
        """Their tensors that hold it."""
        family, path = self.family, ".".join(self.path)
        if path == "head.tokens":
            return [family.head]
        modules = family.modules[path if self.path[0] == "embedding" else path.rpartition(".")[0]]
        prefix = family.trunk + (f"{family.layer}.{layer}." if self.is_stacked else "")
        return [f"{prefix}{module}.{'bias' if self.path[-1] == 'bias' else 'weight'}" for module in modules.split()]

    def their_shapes(self) -> list[tuple[int, ...]]:
        *inputs, outputs = self.shape[self.is_stacked :]
        widths = self._qkv_widths() if len(self.names()) == 3 else [outputs]
        return [(width, *inputs) if self._is_transposed else (*inputs, width) for width in widths]

    def to_theirs(self, ours: np.ndarray) -> list[np.ndarray]:
        """One layer's array, as the tensors of `names`."""
        parts = [ours]
        if self._is_regrouped:
            inputs, groups = ours.shape[:-1], self.model.num_query_groups
            cuts = np.cumsum(self._qkv_widths()[:2]) // groups
            parts = [part.reshape(*inputs, -1) for part in np.split(ours.reshape(*inputs, groups, -1), cuts, axis=-1)]
            parts = [np.concatenate(parts, axis=-1)] if self.family is GPT2 else parts
        return [part.T if self._is_transposed else part for part in parts]

    def from_theirs(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        parts = [tensor.T if self._is_transposed else tensor for tensor in tensors]
        if not self._is_regrouped:
            return parts[0]
        inputs, groups = parts[0].shape[:-1], self.model.num_query_groups
        parts = np.split(parts[0], 3, axis=-1) if self.family is GPT2 else parts
        return np.concatenate([part.reshape(*inputs, groups, -1) for part in parts], axis=-1).reshape(*inputs, -1)

    @property
    def _is_transposed(self) -> bool:
        """PyTorch's linears are (out, in). GPT-2's are (in, out), like ours."""
        return self.path[-1] == "weight" and self.family is not GPT2

    @property
    def _is_regrouped(self) -> bool:
        """Our columns go group by group, as GPT-NeoX's do. The others have all queries, all keys, all values."""
        return "qkv" in self.path and self.family is not NEOX

    def _qkv_widths(self) -> list[int]:
        model = self.model
        return [heads * model.kv_channels for heads in (model.num_attention_heads, *[model.num_query_groups] * 2)]


def parameters(family: Family, model: ModelConfig) -> Any:
    """A logical tree of Parameters."""
    return jax.tree.map_with_path(
        lambda path, leaf: Parameter(family, model, tuple(step.key for step in path), leaf.shape),
        Gpt(model).logical_shapes(),
    )

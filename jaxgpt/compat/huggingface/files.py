"""A model's files, in a folder or on the hub. Only JSON and safetensors are ever opened."""

import logging
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jaxgpt.errors import UserError
from jaxgpt.hub import HubError, HubOutOfReachError, find_on_hub
from jaxgpt.json_files import read_json_object

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PRECISIONS = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}
NUMPY_TYPES = {"fp32": np.float32, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}


class Repository:
    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.name, self.folder = name, path if name and path.is_dir() else None
        if path.is_file():
            raise UserError(f"{name} is a file. Give the model's folder, such as {path.parent}.")
        if self.folder is None and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise UserError(
                f"There is no model at {name!r}. Give a workdir, a checkpoint, a Hugging Face folder or a hub name."
            )

    def find(self, *files: str, optional: bool = False) -> Path | None:
        """The first of these that the model has. An `optional` file is done without if the hub is out of reach."""
        if self.folder is not None:
            return next((self.folder / file for file in files if (self.folder / file).is_file()), None)
        try:
            return find_on_hub(self.name, *files)
        except HubError as error:
            if optional and isinstance(error, HubOutOfReachError):
                logger.info("%s could not be fetched, so %s is taken to have none.", files[0], self.name)
                return None
            raise UserError(
                f"There is no folder {self.name!r} here, and no model of that name could be fetched from the Hugging "
                f"Face hub ({' or '.join(files)}: {error}). Check the path, or the name, the network and your access."
            ) from error


class Tensors:
    """The tensors of one safetensors file or several, by name. Opening reads only the headers."""

    def __init__(self, repository: Repository) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}
        for path in _weight_files(repository):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    if name in self._files:
                        raise UserError(f"{name} is in both {self._files[name]} and {path}. Save the model again.")
                    header = file.get_slice(name)
                    self._files[name], self.types[name] = path, header.get_dtype()
                    self.shapes[name] = tuple(header.get_shape())

    def read(self, name: str) -> np.ndarray:
        with _open(self._files[name]) as file:
            return file.get_tensor(name)


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Download it again; a Git clone needs `git lfs pull`."
        ) from None


def _weight_files(repository: Repository) -> list[Path]:
    if not (index := repository.find(WEIGHTS, INDEX)):
        raise UserError(
            f"{repository.name} has no {WEIGHTS} or {INDEX}. Pickled weights, such as pytorch_model.bin, can run code "
            "and are never loaded. If you trust them, load the model in transformers and call save_pretrained."
        )
    if index.name == WEIGHTS:
        return [index]
    listed = read_json_object(index).get("weight_map")
    if not isinstance(listed, dict) or not all(re.fullmatch(r"[^/\\]+\.safetensors", str(n)) for n in listed.values()):
        raise UserError(f"{index} must have a weight_map that names safetensors files beside it. Download it again.")
    files = []
    for name in sorted(set(listed.values())):
        if not (file := repository.find(name)):
            raise UserError(f"{repository.name} lacks {name}, which {INDEX} lists. Copy or download it again.")
        files.append(file)
    return files

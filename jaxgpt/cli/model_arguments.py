"""Flags shared by the commands that use a trained model."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxgpt.cluster.backend import start_devices
from jaxgpt.config import SETTINGS
from jaxgpt.errors import UserError, is_out_of_memory

if TYPE_CHECKING:
    from jaxgpt.checkpoint.stored_model import StoredModel
    from jaxgpt.inference.network import Network

logger = logging.getLogger(__name__)

PRECISIONS = SETTINGS["train.precision"].choices


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="M",
        help="a workdir, a checkpoint in it, an average, a Hugging Face folder or a hub name",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--prepend-bos",
        action=argparse.BooleanOptionalAction,
        help="whether texts begin with the start token (default: as the model's documents did)",
    )
    add = parser.add_argument_group("for a model that was trained on ids, with the null tokenizer").add_argument
    add("--tokenizer", metavar="T", help="the tokenizer that made its data")
    add("--tokenizer-type", choices=SETTINGS["data.tokenizer_type"].choices, help="as data.tokenizer_type")
    add("--merge-file", metavar="FILE", help="as data.merge_file")


def add_running_model(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_layout(parser)


def add_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensor", type=int, default=1, metavar="N", help="devices that share each matrix; the rest are data parallel"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="of compute (default: fp32)")


def model_from(args: argparse.Namespace) -> "StoredModel":
    from jaxgpt.run.models import open_to_run

    if args.tokenizer is None and (args.tokenizer_type or args.merge_file):
        raise UserError("--tokenizer-type and --merge-file describe a --tokenizer. Give that too, or leave them out.")
    model = open_to_run(args.model)
    if args.tokenizer is not None:
        model.use_tokenizer(args.tokenizer, args.tokenizer_type or "auto", args.merge_file)
    if args.prepend_bos is not None:
        model.use_start_token(args.prepend_bos)
    return model


@contextlib.contextmanager
def running(model: "StoredModel", args: argparse.Namespace, batch_flag: str) -> Iterator["Network"]:
    """The model on the devices, for a command whose memory grows with `batch_flag`."""
    logger.info("Loading %s, and compiling.", model.name)
    start_devices()
    try:
        yield model.network(args.tensor, args.precision)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        halve = ", --precision bf16" if args.precision == "fp32" else ""
        raise UserError(f"Out of memory. Try a lower {batch_flag}{halve}, or more devices with --tensor.") from error

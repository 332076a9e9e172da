"""Flags that name files: the data, the tokenizer and the checkpoints."""

import shlex
from pathlib import Path

from jaxgpt.checkpoint_files import checkpoint_folders
from jaxgpt.compat.megatron.dialects import GPT2_VOCABULARY
from jaxgpt.compat.megatron.draft import Draft
from jaxgpt.compat.megatron.table import TOKENIZERS
from jaxgpt.errors import UserError

_PATHS = {
    "--data-path": "data.path",
    "--dataset": "data.path",
    "--train-data-path": "data.train_path",
    "--valid-data-path": "data.valid_path",
    "--test-data-path": "data.test_path",
}
_TOKENIZER_FLAGS = {"sentencepiece": "--tokenizer-model", "huggingface": "--tokenizer-model", "null": "--vocab-size"}
_DOCUMENT_KEYS = ("data.eod_mask_loss", "data.reset_attention_mask", "data.reset_position_ids")
# What Megatron and DeepSpeed leave in a checkpoint folder.
_FOREIGN = (
    "latest_checkpointed_iteration.txt",
    "iter_0*",
    "mp_rank_*",
    "global_step*",
    "*.distcp",
    "model_optim_rng.pt",
)


def data(draft: Draft) -> None:
    for flag, key in _PATHS.items():
        if words := draft.take(flag):
            draft.set(key, words[0] if len(words) == 1 else shlex.join(words), flag)
    if "data.path" in draft.defaults and not {"data.path", "data.train_path"} & draft.values.keys():
        draft.warnings.append("There is no --data-path, so this trains on random tokens, as Galvatron's examples do.")


def tokenizer(draft: Draft, dialect: str) -> str | None:
    """Returns the flags that are missing, if any."""
    name, size = draft.take("--tokenizer-type"), draft.unread.get("--vocab-size")
    is_mock = draft["data.path"] == "builtin:mock" and not draft["data.train_path"]
    if name is None and "--vocab-file" not in draft.unread:
        if "data.tokenizer" in draft.values:
            return None
        if model := draft.take("--tokenizer-model"):
            draft.set("data.tokenizer", model, "--tokenizer-model")
        elif size or dialect == "oneflow" or is_mock:
            # These read token ids and no text, so they need only know how many there are.
            last = (size or GPT2_VOCABULARY) - 1
            draft.defaults |= {"data.tokenizer_type": "null", "data.tokenizer": str(last)}
            if asking := [draft.sources[key] for key in _DOCUMENT_KEYS if draft[key] and not is_mock]:
                draft.warnings.append(
                    f"There is no tokenizer, so for {' and '.join(asking)} a document ends at the last id, {last}. "
                    "If the data has another, give its tokenizer."
                )
        else:
            return "--vocab-file and --merge-file (or another --tokenizer-type)"
    else:
        kind = TOKENIZERS[name or "GPT2BPETokenizer"]
        needed = {_TOKENIZER_FLAGS.get(kind, "--vocab-file"): "data.tokenizer"}
        if kind == "gpt2_bpe":
            needed["--merge-file"] = "data.merge_file"
        if missing := [flag for flag in needed if flag not in draft.unread]:
            raise UserError(f"--tokenizer-type {name or 'GPT2BPETokenizer'} needs {' and '.join(missing)}.")
        draft.set("data.tokenizer_type", kind, "--tokenizer-type")
        for flag, key in needed.items():
            draft.set(key, str(draft.take(flag)), flag)
    if size := draft.take("--vocab-size"):
        draft.set("model.vocab_size", size, "--vocab-size")
    return None


def checkpoints(draft: Draft) -> Path | None:
    """Returns the workdir."""
    save, load = draft.take("--save"), draft.take("--load")
    workdir = Path(save).expanduser() if save else None
    draft.defaults["checkpoint.save"] = workdir is not None
    if workdir is None:
        keys = ("checkpoint.interval", "checkpoint.save_initial")
        asking = [draft.sources[key] for key in keys if key in draft.values]
        asking += ["--save-last"] * draft.take("--save-last", False)
        lead = f"{' and '.join(asking)} can't act without --save" if asking else "There is no --save"
        draft.warnings.append(f"{lead}, so no checkpoint will be written.")
    draft.take("--save-last")
    if pretrained := draft["checkpoint.init_from"]:
        refuse_foreign_checkpoint(draft.sources["checkpoint.init_from"], pretrained)
    if load:
        _load(draft, load, workdir)
    if draft["checkpoint.init_from"]:
        draft.drop("checkpoint.load_optimizer", "fine-tuning starts Adam afresh, and keeps its own state on a restart")
    elif not draft["checkpoint.resume_from"]:
        draft.drop("checkpoint.load_optimizer", "there is no checkpoint under --load")
    return workdir


def _load(draft: Draft, load: str, workdir: Path | None) -> None:
    refuse_foreign_checkpoint("--load", load)
    is_workdir = workdir is not None and Path(load).expanduser().resolve() == workdir.resolve()
    required, finetune = draft.take("--exit-on-missing-checkpoint"), draft.take("--finetune")
    if is_workdir and draft["checkpoint.init_from"]:
        return  # as in Megatron, --pretrained-checkpoint stands in until there is a checkpoint to resume
    if finetune and is_workdir:
        raise UserError(
            f"--finetune starts a new run from the weights in {load}, so that can't also be --save. Give --save a "
            "new folder, or take --finetune out to resume."
        )
    if finetune:
        draft.set("checkpoint.init_from", load, "--finetune")
    elif required or not is_workdir:
        draft.set("checkpoint.resume_from", load, "--load")
    elif not checkpoint_folders(load):
        draft.warnings.append(f"--load {load} has no checkpoint yet, so the run starts from random weights.")
    elif not draft["checkpoint.load_optimizer"]:  # which acts only on a checkpoint that is named
        draft.set("checkpoint.resume_from", load, "--load")


def refuse_foreign_checkpoint(flag: str, path: str) -> None:
    folder = Path(path).expanduser()
    marks = (file for name in _FOREIGN for file in folder.glob(name))
    found = folder if folder.suffix in (".pt", ".pth") else next(marks, None)
    if found and not checkpoint_folders(folder):
        raise UserError(
            f"{flag} {path} is a PyTorch checkpoint ({found.name}), and jaxgpt reads only its own. Convert it to a "
            "Hugging Face folder with Megatron's or transformers' tools, then give --load FOLDER --finetune, and a new "
            "--save."
        )

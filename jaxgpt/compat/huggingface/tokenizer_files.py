"""Any of our tokenizers as the files that AutoTokenizer loads, with the same ids."""

import json
import logging
from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError

logger = logging.getLogger(__name__)

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_PROBES = ("Hello, World! It's a naïve café of 1984.", " two  spaces\tand\n\nlines ", "日本語 \N{GRINNING FACE}")


def tokenizer_files(tokenizer: Tokenizer, start_tokens: Sequence[int], context: int) -> dict[str, bytes]:
    if tokenizer.backend is not None:
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    elif tokenizer.kind == "null":
        backend = tokenizers.Tokenizer(models.WordLevel({str(token): token for token in range(tokenizer.vocab_size)}))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        backend = _from_sentencepiece(tokenizer)
    # It must add what the model expects before a text, and nothing else.
    starts = [(f"start{token}", token, backend.id_to_token(token)) for token in start_tokens]
    backend.post_processor = processors.TemplateProcessing(
        single=[*(name for name, _, _ in starts), "$A"],
        special_tokens=[{"id": name, "ids": [token], "tokens": [spelling]} for name, token, spelling in starts],
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    # A named token is matched inside words, and the null tokenizer's would be a number.
    if tokenizer.eod is not None and tokenizer.kind != "null":
        settings["eos_token"] = backend.id_to_token(tokenizer.eod)
    if starts:
        settings["bos_token"] = starts[0][2]
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}
    return tokenizer.files() | {name: content.encode() for name, content in files.items()}


def _from_sentencepiece(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.files()["tokenizer.model"])  # type: ignore[attr-defined]
    trainer, normalizer, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        backend = tokenizers.Tokenizer(models.Unigram(scored, trainer.unk_id, trainer.byte_fallback))
    elif trainer.model_type == trainer.BPE:
        # SentencePiece joins whichever neighbours make the best-scored piece, so every way to make one is a merge.
        ids = {piece.piece: token for token, piece in enumerate(proto.pieces)}
        best_first = [p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == kinds.NORMAL]
        halves = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(1, len(piece)))
        merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
        unknown = proto.pieces[trainer.unk_id].piece
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
        backend = tokenizers.Tokenizer(model)
    else:
        raise UserError(f"{tokenizer.name} is a SentencePiece word or character model. Only BPE and unigram export.")
    steps: list[normalizers.Normalizer] = []
    if normalizer.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalizer.precompiled_charsmap))
    if normalizer.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z| +(?= )"), ""))
    steps += [normalizers.Prepend(_SPACE)] * normalizer.add_dummy_prefix
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undo, decoders.Strip(" ", int(normalizer.add_dummy_prefix), 0)])
    backend.add_special_tokens([piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)])
    probes = [*_PROBES, *(f"a{piece.piece}b" for piece in proto.pieces if piece.type == kinds.USER_DEFINED)]
    if differing := [text for text in probes if backend.encode(text).ids != tokenizer.encode(text)]:
        logger.warning(
            "tokenizer.json can't express all of %s: it splits %a differently. Encode with tokenizer.model.",
            *(tokenizer.name, differing[0]),
        )
    return backend

"""Marian's tokenizer is Python around SentencePiece, and a file holds only one of the package tokenizers."""

from typing import Any

from tico.errors import InputError

_NEVER = -1e4
"""The score of a piece that only the target's language has."""
_TRIAL_PIECES = 200


def portable(tokenizer: Any) -> Any:
    """A tokenizer that can travel in a file, if this is Marian's. Any other is returned as it is."""
    if type(tokenizer).__name__ != "MarianTokenizer":
        return tokenizer
    import transformers

    core = _unigram(tokenizer)
    pieces = map(tokenizer.spm_source.id_to_piece, range(min(len(tokenizer.spm_source), _TRIAL_PIECES)))
    text = "  ".join(piece.lstrip("▁") for piece in pieces if not piece.startswith("<"))
    trial = tokenizer.encode(text, verbose=False)
    if tokenizer.separate_vocabs or (core.encode(text).ids != trial and tokenizer.unk_token_id not in trial):
        raise InputError(
            "This MarianTokenizer cannot travel in a file: it has two vocabularies, or splits text in another way "
            "than SentencePiece's unigram model. Export without --task."
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokenizer.special_tokens_map)


def _unigram(marian: Any) -> Any:
    """It splits as the source's SentencePiece model does, and numbers the pieces by the vocabulary of both sides."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError as error:
        raise InputError("Exporting Marian's tokenizer needs protobuf. Run: pip install protobuf") from error
    source = ModelProto.FromString(marian.spm_source.serialized_model_proto())
    scores, pieces = {one.piece: one.score for one in source.pieces}, {n: piece for piece, n in marian.encoder.items()}
    ordered = [pieces.get(number, f"<unused {number}>") for number in range(max(pieces) + 1)]
    core = Tokenizer(models.Unigram([(piece, scores.get(piece, _NEVER)) for piece in ordered], marian.unk_token_id))
    table = source.normalizer_spec.precompiled_charsmap
    spaces = normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")
    core.normalizer = normalizers.Sequence([*([normalizers.Precompiled(table)] if table else []), *spaces])
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = marian.eos_token, marian.eos_token_id
    core.post_processor = processors.TemplateProcessing(["$A", end[0]], special_tokens=[end])
    core.add_special_tokens(marian.all_special_tokens)
    core.add_tokens(marian.supported_language_codes)
    return core

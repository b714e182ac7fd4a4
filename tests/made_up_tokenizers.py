"""Small trained tokenizers that cut text as those of real families do."""

from helpers import TEMPLATE
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEXTS = [
    "Where's my parcel? I'VE paid $1,234.50 on 2024-12-25 for 123456 bells!!",
    "  two  spaces\tand a tab\n\n    def f(x):\r\n        return x**2  ",
    "Café naïve 日本語のテキスト שלום 👩‍🎨",
]
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_level(kind):
    backend = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    digits = {"llama-bpe": r"\p{N}{1,3}", "qwen2": r"\p{N}"}.get(kind)
    steps = [pre_tokenizers.Split(Regex(WORDS % digits), "isolated")] if digits else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not digits)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.normalizer = normalizers.NFC() if kind == "qwen2" else None
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    return backend


def _sentencepiece():
    vocabulary = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    merges = [("▁", "t"), ("a", "r"), ("e", "r"), ("▁", "p"), ("▁p", "a"), ("▁p", "ar"), ("▁", "▁"), ("u", "s")]
    vocabulary += ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(vocabulary)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def bpe_tokenizer(kind, template=TEMPLATE, marks=("<|start|>", "<|end|>"), bos=None):
    """`kind` is llama.cpp's name for it. The last of `marks` ends a turn."""
    backend = _sentencepiece() if kind == "sentencepiece" else _byte_level(kind)
    backend.add_special_tokens([*filter(None, [bos]), *marks])
    backend.add_tokens(["<think>", "</think>"] if "think>" in template else [])
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=marks[-1], chat_template=template)

"""For the tests of writing and of reading GGUF."""

import json

import gguf
import numpy as np
import tokenizers
import torch
from tokenizers import decoders, normalizers, pre_tokenizers

import looplm

QWEN = {"mixers": [{"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 16, "qk_norm": "head"}]}
LLAMA3 = {"kind": "llama3", "factor": 8, "original_context": 16, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"kind": "yarn", "factor": 16, "original_context": 64}
LINEAR = {"kind": "rope", "scaling": {"kind": "linear", "factor": 4}}
PER_PAIR = {"kind": "rope", "scaling": {"kind": "per-pair", "multipliers": [0.5, 0.3, 1, 1, 0, 0, 0, 0]}}
ATTENTION = {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 16}
BIASES = {
    "mixers": [ATTENTION | {"qkv_bias": True, "out_bias": True}],
    "mlp": {"kind": "swiglu", "width": 96, "bias": True},
}
TEXT = "It's 12345 o'clock,  isn't it?\n\nThe naïve café 東京 🙂 said: \"I'LL loop\"\tagain   and again.\n"


def their_logits(llama_cpp, path, ids):
    """With a float32 cache, so that only the model is compared."""
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, 1, 1
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    assert model
    context, rows = llama_cpp.llama_init_from_model(model, settings), []
    vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    for token in ids.tolist():
        one = (llama_cpp.llama_token * 1)(token)
        assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(one, 1)) == 0
        rows.append(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocab,)).copy())
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return torch.from_numpy(np.stack(rows))


def with_tokenizer(kind):
    """A model with a tokenizer that is trained on `TEXT`, and set up as that family's are."""
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    pieces = kind == "sentencepiece"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=pieces, ignore_merges=kind == "llama3"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if digits := {"qwen": r"\p{N}", "llama3": r"\p{N}{1,3}", "unknown": r"\p{N}{2}"}.get(kind):
        split = pre_tokenizers.Split(tokenizers.Regex(words % digits), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if pieces:
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    alphabet = [] if pieces else pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256) if pieces)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=258 if kind == "bytes" else 330,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([TEXT[:50], TEXT[-30:]], trainer)
    if kind in ("llama3", "sentencepiece"):
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    description = json.loads(backend.to_str())
    description["added_tokens"] = description["added_tokens"][:2]
    model = looplm.build("nanbeige", size=1, vocab_size=336)
    model.companions = {
        "tokenizer.json": json.dumps(description).encode(),
        "tokenizer_config.json": b'{"bos_token": "<s>", "eos_token": "</s>"}',
    }
    return model


def random_blocks(kind, rows, inputs, seed=0):
    """[row, byte]: any levels, and scales of both signs, some of them too small for a normal float16."""
    random = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(rows, inputs // weights, size), dtype=np.uint8)
    scales = blocks.view(np.float16)[..., {"Q6_K": slice(-1, None), "Q4_K": slice(2)}.get(kind, slice(1))]
    scales[:] = 1e-4 * random.standard_normal(scales.shape)
    return blocks.reshape(rows, -1)


def values_of(blocks, kind):
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


def rewritten(path, out, changes=None, tensors=dict, **options):
    """A copy by the gguf library. A change to None removes a key, and `tensors` maps {name: (data, type)} to others."""
    reader = gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= changes or {}
    writer = gguf.GGUFWriter(out, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(
                key,
                value,
                *(reader.fields[key].types if key in reader.fields else [gguf.GGUFValueType.get_type(value)]),
            )
    for name, (data, kind) in tensors({each.name: (each.data, each.tensor_type) for each in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out

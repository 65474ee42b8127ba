"""Tiny Transformers models, saved as the Hub's are."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

_DECODER = {
    "vocab_size": 2000,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_BERT = {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}


def built(name, seed=0, **settings):
    torch.manual_seed(seed)
    kind, sizes = {
        "llama": ("LlamaForCausalLM", _DECODER),
        "tied": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
        "base": ("LlamaModel", {**_DECODER, "tie_word_embeddings": True}),
        # More than ten experts, which sort otherwise as text than as numbers.
        "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 11}),
        "t5": (
            "T5ForConditionalGeneration",
            {"vocab_size": 2000, "d_model": 128, "d_ff": 192, "num_layers": 2, "num_heads": 2},
        ),
        "bert": ("BertForMaskedLM", _BERT),
    }[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**{**sizes, **settings})).eval()
    for parameter in model.parameters():  # norms and biases start out all alike
        if not parameter.is_meta:
            parameter.data += torch.randn_like(parameter) / 50
    return model


def save(model, folder: Path, *, as_bin=False, is_sharded=False, shard_size="1MB", **options):
    """BERT gets its old names. Transformers itself no longer writes `.bin` files."""
    model.save_pretrained(folder, max_shard_size=shard_size if is_sharded else "50GB", **options)
    is_bert = model.config.model_type == "bert"

    def named(key):
        old = key.replace("LayerNorm.weight", "LayerNorm.gamma")
        return old.replace("LayerNorm.bias", "LayerNorm.beta") if is_bert else key

    def file(name):
        return f"pytorch_{name}".replace(".safetensors", ".bin") if as_bin else name

    for path in list(folder.glob("*.safetensors")) if as_bin or is_bert else ():
        state = {named(key): tensor.clone() for key, tensor in load_file(path).items()}
        path.unlink()
        if as_bin:
            torch.save(state, path.with_name(file(path.name)))
        else:
            save_file(state, path, {"format": "pt"})
    for path in list(folder.glob("*.index.json")):
        index = json.loads(path.read_text())
        index["weight_map"] = {named(key): file(at) for key, at in index["weight_map"].items()}
        path.unlink()
        path.with_name(file(path.name)).write_text(json.dumps(index))
    return folder


def logits(model):
    tokens = torch.arange(12).view(1, -1) * 97
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(tokens, **inputs)[0]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())

"""Any of Transformers' model types, shrunk, and loaded both by Transformers and by us."""

import json

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardload.transformers import from_pretrained
from tests.support.compare import assert_same

_TASKS = (
    ("AutoModelForImageTextToText", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ("AutoModel", modeling_auto.MODEL_MAPPING_NAMES),
)
_SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim embedding_size projection_dim out_hidden_size",
    48: "intermediate_size moe_intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "shared_expert_intermediate_size ffn_hidden_size intermediate_size_mlp hidden_dim",
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers "
    "num_decoder_layers num_attention_heads num_key_value_heads n_head n_heads num_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    32: "head_dim d_kv",
    4: "num_local_experts num_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    300: "vocab_size",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_MOST_PARAMETERS = 8_000_000


class Unusable(Exception):
    """Transformers itself cannot build, save or load it at this size."""


def all_types():
    return sorted({name for _, names in _TASKS for name in names})


def _shrunk(settings):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif type(value) is int and key in _SIZE_OF:
            value = min(value, _SIZE_OF[key])
        elif type(value) is int and str(key).endswith("_token_id"):
            value %= 300
        elif isinstance(value, list) and str(key).endswith("layer_types"):
            value = value[:2]
        small[key] = value
    return small


def built(model_type, seed):
    auto = next(getattr(transformers, task) for task, names in _TASKS if model_type in names)
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind.from_dict(_shrunk(kind().to_dict()))
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays large")
    model = auto.from_config(config).to([torch.float32, torch.bfloat16, torch.float16][seed % 3])
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.normal_()
    if model.can_generate():
        model.generation_config.max_new_tokens = 7
    return auto, model


def _saved(model_type, seed, folder):
    auto, model = built(model_type, seed)
    model.save_pretrained(folder, max_shard_size="50GB" if seed % 2 else "200KB")
    if seed % 4 < 2:  # the files then decide
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"dtype": None}))
    return auto, model


def _described(model, info):
    first = {}
    return {
        "class": type(model),
        "info": {key: sorted(value) for key, value in info.items()},
        "ties": [
            (name, first.setdefault(id(value), name))
            for name, value in model.state_dict(keep_vars=True).items()
        ],
        "config": model.config.to_diff_dict(),
        "generation": getattr(model, "generation_config", None),
        "training": model.training,
    }


def _tensors(model):
    return dict(model.named_buffers()) | dict(model.state_dict())


def compare(model_type, seed, bucket):
    """From a folder that `save_pretrained` wrote, and from `torch.save` of the state dict."""
    folder = bucket.folder / model_type
    try:
        auto, model = _saved(model_type, seed, folder)
        torch.manual_seed(seed)
        theirs, info = auto.from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        raise Unusable(f"{type(error).__name__}: {error}"[:80]) from error
    torch.manual_seed(seed)
    ours, our_info = from_pretrained(auto, **bucket.at(model_type), output_loading_info=True)
    assert _described(ours, our_info) == _described(theirs, info)
    assert_same(_tensors(ours), _tensors(theirs), layout=False)

    saved = {name: tensor.float() for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": model.state_dict()}, folder / "last.ckpt")
    ours = from_pretrained(auto, **bucket.at(f"{model_type}/last.ckpt"), dtype=torch.float32)
    assert_same({name: t.float() for name, t in ours.state_dict().items()}, saved, layout=False)

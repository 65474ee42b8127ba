"""Tiny PEFT models."""

import peft
import torch

from tests.support import pretrained

_LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
_PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
METHODS = {
    "lora": ("LoraConfig", _LORA),
    "dora": ("LoraConfig", {**_LORA, "use_dora": True}),
    "modules_to_save": ("LoraConfig", {**_LORA, "modules_to_save": ["lm_head", "norm"]}),
    "embeddings": ("LoraConfig", {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}),
    "tokens": ("LoraConfig", {**_LORA, "trainable_token_indices": [1, 2]}),
    "experts": ("LoraConfig", {**_LORA, "target_parameters": ["experts.down_proj"]}),
    "ia3": ("IA3Config", {}),
    "vera": ("VeraConfig", {"r": 2, "target_modules": ["q_proj"]}),
    "prompt": ("PromptTuningConfig", _PROMPT),
    "prefix": ("PrefixTuningConfig", _PROMPT),
}


def config_of(method, **changes):
    kind, settings = METHODS[method]
    return getattr(peft, kind)(**{**settings, **changes})


def base(seed=0, name="llama", device="cpu"):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1}
    with torch.device(device):
        model = pretrained.built(name, seed, **sizes)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def wrapped(model, config, seed, adapter="default"):
    """With an adapter that seems to have been trained."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config, adapter).eval()
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.is_meta:
            parameter.data += torch.randn_like(parameter) / 9
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([[1, 2, 3, 40]])).logits

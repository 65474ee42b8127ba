"""An adapter's tensors mean what its config says, so the model's config must say the same."""

import json
from collections.abc import Iterator
from typing import Any

# They leave the adapter's output as it is, or choose its tensors, whose names are matched anyway.
_HARMLESS = frozenset({
    *("inference_mode", "base_model_name_or_path", "revision", "peft_version", "auto_mapping"),
    *("task_type", "runtime_config", "eva_config", "target_modules", "exclude_modules"),
    *("modules_to_save", "layers_to_transform", "layers_pattern", "tokenizer_name_or_path"),
    *("tokenizer_kwargs", "prompt_tuning_init", "prompt_tuning_init_text", "megatron_core"),
})  # fmt: skip
# Any other way to initialise an adapter may change the base model's weights, or the method itself.
_PLAIN_INITS = (None, True, False, "gaussian", "orthogonal", "eva")


def differences(saved: Any, own: Any) -> Iterator[str]:
    """Between two of PEFT's configs. A setting counts unless it is known not to."""
    theirs, ours = _settings(saved), _settings(own)
    for name in ["peft_type"] if saved.peft_type != own.peft_type else ours:
        if theirs.get(name) != ours[name]:
            yield f"{name} is {theirs.get(name)}, but the model's is {ours[name]}"


def change_to_the_base(config: Any) -> str | None:
    """The setting by which wrapping may have changed the base model itself."""
    for name, value in vars(config).items():
        is_rewritten = _is_init(name) and value not in _PLAIN_INITS
        if is_rewritten or (name == "layer_replication" and value):
            return f"{name}={value!r}"
    return None


def _is_init(name: str) -> bool:
    return name.startswith("init_") and name.endswith("weights")


def _settings(config: Any) -> dict[str, str]:
    """As JSON, in which a set, a tuple and a list are alike."""
    return {
        name: json.dumps(_plain(name, value), sort_keys=True, default=_listed)
        for name, value in config.to_dict().items()
        if name not in _HARMLESS and not name.endswith("dropout")
    }


def _plain(name: str, value: Any) -> Any:
    if _is_init(name) and value in _PLAIN_INITS:
        return True
    if value in ({}, []):  # writers differ in how they say that nothing is set
        return None
    if name == "target_parameters" and isinstance(value, list):
        return set(value)
    return int(value) if type(value) is float and value.is_integer() else value


def _listed(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)

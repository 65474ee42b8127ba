"""Which saved tensors a Transformers model needs in float32, by asking the model itself."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from shardload._base import hosts
from shardload._base.text import printable, quoted
from shardload._model.hugging_face.conversions import OLDEST_TRANSFORMERS, renaming_of


class UnknownModel(Exception):
    """Transformers cannot say. The message is a phrase that tells why."""


def needs_float32(
    config: bytes | None, names: Iterable[str], dtype: torch.dtype
) -> dict[str, bool]:
    """Whether `from_pretrained(dtype=dtype)` keeps each tensor wide. Unknown names are left out."""
    if config is None:
        raise UnknownModel("there is no config.json beside the weights")
    if not hosts.installed("transformers", OLDEST_TRANSFORMERS):
        raise UnknownModel(f"Transformers {OLDEST_TRANSFORMERS} or later is not installed")
    try:
        return _ask(config, names, dtype)
    except UnknownModel:
        raise
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}"[:200])
        raise UnknownModel(f"Transformers cannot build its config.json ({cause})") from None


def _ask(config: bytes, names: Iterable[str], dtype: torch.dtype) -> dict[str, bool]:
    from transformers import core_model_loading as loading

    model = _on_meta(json.loads(config), dtype)
    own = model.state_dict()
    _, key_of = renaming_of(model, own)
    globs = list(model._get_dtype_plan(dtype))
    kept = loading.build_glob_alternation(globs)[0]
    found = {}
    for name in names:
        key, _ = key_of(name)
        if globs and kept.search(key):
            found[name] = True
        elif key in own:
            found[name] = own[key].dtype in (torch.float32, torch.float64)
    return found


def _on_meta(settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """Only Transformers' own classes are used, so no code of the checkpoint's runs."""
    import transformers
    from transformers.integrations import is_deepspeed_zero3_enabled

    if is_deepspeed_zero3_enabled():  # building one would wait for the other ranks
        raise UnknownModel("no model can be built alone while ZeRO-3 is on")
    kind, [name, *_] = str(settings.get("model_type")), settings.get("architectures") or [None]
    if kind not in transformers.CONFIG_MAPPING:
        raise UnknownModel(f"Transformers has no model of type {quoted(kind)}")
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    # A config that was saved apart from its model names no class.
    cls: Any = getattr(transformers, name) if name else transformers.MODEL_MAPPING[type(config)]
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return cls._from_config(config, dtype=dtype, attn_implementation="eager")

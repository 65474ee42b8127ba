"""Checks a model that vLLM built from a folder without the weights that it is then given.

vLLM reads the safetensors headers in that folder. So it is asked again, with the real ones.
"""

import copy
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from zlib_ng import zlib_ng

from shardload._base.errors import MismatchError
from shardload._base.text import listed, printable, quoted
from shardload._formats.hugging_face import hf_shards
from shardload._formats.listing import SUFFIXES
from shardload._types.manifest import TensorInfo

Named = tuple[str, torch.Tensor]

_ADVICE = "Serve the folder that `shardload snapshot URI --no-weights` prints"
_HEAD = "lm_head.weight"
_ROWS = 1024

logger = init_logger("vllm.shardload")


class ConfigOnlyModel:
    """`uri` is the weights' name, as it may be shown."""

    def __init__(self, model: Any, model_config: Any, load_config: Any, uri: str) -> None:
        self._model, self._config, self._load_config = model, model_config, load_config
        self._uri, self._folder = uri, printable(model_config.model)
        self._heads: dict[str, tuple[int, ...]] = {}
        self._require_dense_modules()

    @property
    def depends_on_headers(self) -> bool:
        config = self._config
        is_tied = getattr(config.hf_config, "tie_word_embeddings", False)
        return is_tied or config.quantization is not None or config.hf_config.dtype is None

    def compare_with(self, tensors: Mapping[str, TensorInfo]) -> None:
        entries = (hf_shards.ShardEntry(n, t.dtype, t.shape) for n, t in tensors.items() if t.dtype)
        header = hf_shards.header(e for e in entries if hf_shards.can_hold(e))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.safetensors").write_bytes(header)
            informed = copy.copy(self._config)
            informed.model, informed.hf_config = folder, copy.deepcopy(informed.hf_config)
            informed.word_embeddings_untied_by_checkpoint = False
            informed.maybe_untie_word_embeddings()
            # A model that only embeds has no use for a head.
            if informed.word_embeddings_untied_by_checkpoint and informed.convert_type != "embed":
                self._heads = {n: tuple(t.shape) for n, t in tensors.items() if n.endswith(_HEAD)}
            self._require_same_quantization(folder)
            self._warn_of_dtype(folder)

    def checking_head(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Many checkpoints repeat a tied head, and tying loses nothing of those."""
        crcs: dict[str, int] = {}
        for name, tensor in tensors:
            if tuple(tensor.shape) in self._heads.values():
                crcs[name] = _crc_of(tensor)
            yield name, tensor
        others = {crc for name, crc in crcs.items() if name not in self._heads}
        for name in (name for name in self._heads if name in crcs and crcs[name] not in others):
            raise MismatchError(
                f"{self._uri} has its own {quoted(name)}, which vLLM would drop: the config in "
                f"{self._folder} says that it is tied to the embeddings. {_ADVICE} if the weights "
                "are safetensors, or set tie_word_embeddings to false in the config."
            )

    def _require_same_quantization(self, with_headers: str) -> None:
        layers = [m for m in self._model.modules() if getattr(m, "quant_config", None)]
        layers = [m for m in layers if hasattr(m, "quant_method")]
        if self._config.quantization is None or not layers:
            return
        if (
            type(layers[0].quant_config).maybe_update_config
            is QuantizationConfig.maybe_update_config
        ):
            return  # this method reads no headers
        packed = layers[0].quant_config.packed_modules_mapping
        built, wanted = (self._quantization(f, packed) for f in (self._config.model, with_headers))
        if repr(vars(built)) == repr(vars(wanted)):
            return
        names = {module: name for name, module in self._model.named_modules()}
        wrong = []
        for layer in layers:
            prefix = getattr(layer, "prefix", "") or getattr(layer, "layer_name", names[layer])
            # A copy, since choosing a method may set the layer's attributes.
            kinds = {type(q.get_quant_method(copy.copy(layer), prefix)) for q in (built, wanted)}
            wrong += [prefix] * (len(kinds) > 1)
        if wrong:
            raise MismatchError(
                f"{self._uri} is not quantized as vLLM built {listed(wrong, 3)}, for it found no "
                f"headers of these weights in {self._folder}. {_ADVICE}."
            )

    def _quantization(self, folder: str, packed: Any) -> Any:
        config = copy.deepcopy(self._config)
        quantization = get_quant_config(config, self._load_config)
        quantization.maybe_update_config(folder, config.hf_config, config.revision)
        if mapper := getattr(self._model, "hf_to_vllm_mapper", None):
            quantization.apply_vllm_mapper(mapper.get_rename_mapper())
        quantization.packed_modules_mapping = packed
        return quantization

    def _warn_of_dtype(self, with_headers: str) -> None:
        """No error, since nothing tells whether the user chose it."""
        config = self._config
        assumed, saved = (
            ModelArchConfigConvertorBase.get_torch_dtype(
                config.hf_config, folder, config.revision, config.config_format
            )
            for folder in (config.model, with_headers)
        )
        if saved not in (assumed, config.dtype):
            logger.warning(
                "%s holds %s, but the config in %s names no dtype, and the model is %s. "
                "Pass --dtype if that is not meant.",
                *(self._uri, saved, self._folder, config.dtype),
            )

    def _require_dense_modules(self) -> None:
        """vLLM reads sentence-transformers' last layers itself, and skips those that it lacks."""
        listing = Path(self._config.model, "modules.json")
        if self._config.runner_type != "pooling" or not listing.is_file():
            return
        modules = json.loads(listing.read_bytes())
        for module in modules.get("modules", ()) if isinstance(modules, dict) else modules:
            folder = listing.parent / module.get("path", "")
            has_weights = any(path.name.endswith(SUFFIXES) for path in folder.glob("*"))
            if module.get("type", "").endswith(".Dense") and not has_weights:
                raise MismatchError(
                    f"{self._folder} lacks the weights of its module {quoted(module['path'])}, "
                    f"which vLLM would leave out, since 'uri' is not for those. {_ADVICE}."
                )


def _crc_of(tensor: torch.Tensor) -> int:
    """Of its values, whichever dtype they were saved in."""
    crc = 0
    for rows in tensor.split(_ROWS):
        crc = zlib_ng.crc32(rows.to("cpu", torch.float32).contiguous().numpy(force=True).data, crc)
    return crc

"""The layers for multi-token prediction, which `generate` reads from the model's folder."""

import functools
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import closing
from dataclasses import replace
from typing import Any

from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel
from transformers.utils import SAFE_WEIGHTS_NAME

from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._hosts.transformers.weights import model_in
from shardload._planning.selection import Selected
from shardload._read.checkpoint import Checkpoint
from shardload._read.options import LoadOptions
from shardload._read.streaming import BatchStream
from shardload._storage.store import changed
from shardload._types.manifest import Manifest

_METHOD = "_get_candidate_generator"


def read_on_first_use(model: Any, asked: LoadOptions, manifest: Manifest) -> None:
    if hasattr(model, _METHOD) and getattr(model.config.get_text_config(), "num_mtp_layers", None):
        vars(model)[_METHOD] = _CandidateGenerator(model, asked, manifest)


class _CandidateGenerator:
    """The model's own method, for which `name_or_path` is a folder with those layers."""

    def __init__(self, model: Any, asked: LoadOptions, manifest: Manifest) -> None:
        self._model: Any = weakref.ref(model)  # `del model` frees its memory at once
        self._asked, self._files = replace(asked, progress=False), manifest.files
        self._lock = threading.Lock()

    def __call__(self, generation_config: Any, *args: Any, **options: Any) -> Any:
        model = self._model()
        own = functools.partial(getattr(type(model), _METHOD), model, generation_config)
        if not generation_config.use_mtp:
            return own(*args, **options)
        with self._lock:
            name, model.config.name_or_path = model.config.name_or_path, self._folder
            try:
                return own(*args, **options)
            finally:
                model.config.name_or_path = name

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has the plain method, and none of the store's credentials."""
        model = self._model()
        return functools.partial, (getattr(type(model), _METHOD), model)

    @functools.cached_property
    def _folder(self) -> str:
        pattern = MtpModel.get_mtp_weights_regex(self._model())

        def arrange(checkpoint: Checkpoint) -> Selected:
            if (files := checkpoint.manifest.files) != self._files:
                raise changed(next((f for f in self._files if f not in files), files[0]))
            selected = model_in(checkpoint)
            wanted = {name: info for name, info in selected.tensors.items() if pattern.search(name)}
            return replace(selected, tensors=wanted)

        with closing(BatchStream(CPU, arrange).run(self._asked, Channel(), {})) as tensors:
            state = {name: tensor.contiguous().clone() for name, tensor in filter(None, tensors)}
        folder = tempfile.mkdtemp(prefix="shardload-")
        weakref.finalize(self, _remove, folder, os.getpid())
        save_file(state, os.path.join(folder, SAFE_WEIGHTS_NAME))
        return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)

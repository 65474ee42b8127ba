"""`load_into` against `load_state_dict(torch.load(...))`, on generated models and optimizers."""

import io
import random

import pytest
import torch

import shardload
from shardload._base import torch_internals
from shardload._model.names import canonical
from tests.support import models
from tests.support.cases import save
from tests.support.compare import assert_same

pytestmark = pytest.mark.slow

SEEDS, BATCH = 500, 50


def by_torch(model, optimizer, data, strict):
    """The missing and unexpected names, where the model tells them; None if it refuses."""
    saved = torch.load(io.BytesIO(data), weights_only=False)  # far quicker
    try:
        keys = model.load_state_dict(saved["model"], strict=strict)
    except RuntimeError:
        return None
    optimizer.load_state_dict(saved["optimizer"])
    return [sorted(map(canonical, names)) for names in keys or ()]


def move_to_meta(model):
    """Unlike `to("meta")`, keeps the ties and the optimizer's parameters."""
    for tensor in {*model.parameters(), *model.buffers()}:
        if not torch.nn.parameter.is_lazy(tensor):
            blank = torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)
            torch_internals.swap_contents(tensor, blank)


def assert_same_model(model, contents):
    assert_same(models.contents(model), contents, layout=False)


def compare(seed):
    """Returns how the load ended."""
    recipe, strict = models.Recipe(seed), random.Random(-seed).random() < 0.6
    source = recipe.wrapped(recipe.model(is_source=True))
    trained = recipe.optimizer(source, is_source=True)
    models.step(trained)
    data = save({"model": recipe.damaged(source.state_dict()), "optimizer": trained.state_dict()})

    want, got = (recipe.wrapped(recipe.model(is_source=False)) for _ in range(2))
    wanted, resumed = (recipe.optimizer(model, is_source=False) for model in (want, got))
    if recipe.is_simple:
        move_to_meta(got)
    before = models.contents(got)
    torch.manual_seed(seed)  # some loading code makes new modules
    names = by_torch(want, wanted, data, strict)
    torch.manual_seed(seed)
    try:
        restored = shardload.load_into(
            got, io.BytesIO(data), optimizer=resumed, strict=strict, device="cpu"
        )
    except shardload.MismatchError as error:
        is_written = "partly overwritten" in str(error)
        assert_same_model(got, models.contents(want) if is_written else before)
        assert not resumed.state
        assert names is None, error
        return "failed as torch does" if is_written else "refused"

    assert names is not None
    found = [sorted(map(canonical, keys)) for keys in (restored.missing, restored.unexpected)]
    assert found == (names or found)
    assert restored.report.checksum == "verified"
    for _ in ("as loaded", "after a step"):
        assert_same_model(got, models.contents(want))
        assert_same(resumed.state_dict(), wanted.state_dict(), layout=False)
        models.step(resumed)
        models.step(wanted)
    return "loaded"


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_models_and_optimizers_end_up_as_torch_leaves_them(first):
    endings = []
    for seed in range(first, first + BATCH):
        try:
            endings.append(compare(seed))
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert endings.count("loaded") > BATCH / 2
    assert "refused" in endings

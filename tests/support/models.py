"""Seeded models with every kind of loading code, their optimizers, and checkpoints for them."""

import random
from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

WIDTH = 3


class Scaled(nn.Linear):
    """Its extra state acts on the weight that has just been loaded."""

    def get_extra_state(self):
        return {"factor": torch.tensor(2.0), "optimizer": {"param_groups": [{"lr": 1}]}}

    def set_extra_state(self, state):
        self.seen = state
        self.weight.data.mul_(state["factor"])


class Rebuilding(nn.Module):
    """Its extra state says how large its child is."""

    def __init__(self, size):
        super().__init__()
        self.head = nn.Linear(WIDTH, size).requires_grad_(False)

    def get_extra_state(self):
        return self.head.out_features

    def set_extra_state(self, size):
        self.head = nn.Linear(WIDTH, size).requires_grad_(False)


class Deriving(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.seen = metadata.get("version"), self.weight.sum().item()


class Resizing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table = nn.Parameter(torch.randn(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}table" in state:
            self.table.data = self.table.new_empty(state[f"{prefix}table"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


class Odds(nn.Module):
    def __init__(self, is_sparse):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(()))
        self.register_buffer("count", torch.randint(99, (2,)))
        self.register_buffer("absent", None)
        self.register_buffer("empty", torch.ones(0, 2))
        if is_sparse:
            self.register_buffer("graph", torch.randn(2, 2).to_sparse())


class Block(nn.Module):
    pass


class Transposing(Block):
    def load_state_dict(self, state, strict=True):
        turned = {k: v.t() if _is_square(v) else v for k, v in state.items()}
        return super().load_state_dict(turned, strict)


class Silent(Block):
    def load_state_dict(self, state, **options):
        self.seen = list(state)
        super().load_state_dict(state, **options)


def _is_square(value):
    return torch.is_tensor(value) and value.shape == (WIDTH, WIDTH)


def _changing(change, module, state, prefix, *_):
    for key in [key for key, value in state.items() if _is_square(value)]:
        state[key] = change(state[key])


def _keeping(module, state, *_):
    module.seen = [v for v in state.values() if torch.is_tensor(v) and not v.is_sparse]


def _renaming_on_save(module, state, prefix, _):
    for key in [key for key in state if key.startswith(prefix)]:
        state[key.replace(".bias", ".beta")] = state.pop(key)


def _renaming_on_load(module, state, *_):
    for key in [key for key in state if ".beta" in key]:
        state[key.replace(".beta", ".bias")] = state.pop(key)


def _squares(module):
    return [p for p in module.parameters() if not nn.parameter.is_lazy(p) and _is_square(p)]


def _shifting(target, *_):
    for parameter in _squares(target):
        parameter.data.add_(1)


def _looking(target, module, *_):
    module.seen = [parameter.detach().clone() for parameter in _squares(target)]


def _excusing(module, keys):
    keys.missing_keys.clear()
    keys.unexpected_keys.clear()


CHANGES = [
    nn.Parameter,
    torch.t,
    lambda t: t.data,
    lambda t: t.mul_(3),
    lambda t: torch.from_numpy(t.float().numpy() + 1),
    lambda t: torch.tensor(t.tolist()),
    lambda t: torch.empty(0, dtype=t.dtype).set_(
        t.untyped_storage(), t.storage_offset(), t.shape, t.stride()
    ),
]


class Recipe:
    """One seed's model. `is_simple` ones get all their values from the file, so can be on meta."""

    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.is_simple = rng.random() < 0.3
        self.hook_rate = rng.choice([0, 0.1, 0.4])
        self.wrapper = rng.choice([None, None, None, torch.compile, nn.DataParallel])

    def model(self, *, is_source):
        """Sources differ from the others in their values, and in sizes that loading settles."""
        torch.manual_seed(2 * self.seed + is_source)
        rng = random.Random(self.seed + 1)
        kind = rng.choice([Transposing, Silent]) if rng.random() < self.hook_rate else Block
        root = self._block(rng, kind(), 0, is_source)
        self._tie(rng, root)
        for module in list(root.modules()):
            if rng.random() < self.hook_rate:
                self._hook(rng, module, root)
        return root

    def _block(self, rng, block, depth, is_source):
        for name in rng.sample(["a", "b", "c", "module", "0"], rng.randint(2, 4)):
            if depth < 2 and rng.random() < 0.3:
                child = self._block(rng, Block(), depth + 1, is_source)
            else:
                child = self._leaf(rng, is_source)
            name = "inner" if name == "module" and type(child) is Block else name
            block.add_module(name, checkpoint_wrapper(child) if rng.random() < 0.1 else child)
        block.last = nn.Linear(WIDTH, WIDTH)
        return block

    def _leaf(self, rng, is_source):
        linear = partial(nn.Linear, WIDTH, WIDTH)
        plain = [
            linear,
            linear,
            lambda: nn.Embedding(WIDTH, WIDTH),
            lambda: nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last),
            lambda: nn.BatchNorm1d(WIDTH),
            lambda: nn.InstanceNorm1d(WIDTH, affine=True, track_running_stats=rng.random() < 0.5),
            lambda: nn.GRU(WIDTH, 2),
            lambda: nn.Linear(WIDTH, 2, dtype=torch.float64),
            lambda: Odds(not self.is_simple and rng.random() < 0.5),
            linear if is_source else lambda: nn.LazyLinear(WIDTH),
        ]
        custom = [
            lambda: nn.utils.parametrizations.weight_norm(linear()),
            lambda: Scaled(WIDTH, WIDTH),
            lambda: Deriving(WIDTH, WIDTH),
            lambda: Rebuilding(2 + is_source),
            lambda: Resizing(2 + 2 * is_source),
        ]
        return rng.choice(custom if rng.random() < self.hook_rate else plain)()

    def _tie(self, rng, root):
        layers = [m.last for m in root.modules() if isinstance(m, Block)]
        how = rng.choice([None, None, "parameter", "module", "storage", "overlap"])
        root.twin = twin = nn.Linear(WIDTH, WIDTH)
        other = rng.choice(layers)
        if how == "parameter":
            twin.weight = other.weight
        elif how == "module":
            root.twin = other
        elif how == "storage" and not self.is_simple:
            twin.weight.data = other.weight.data
        elif how == "overlap" and not self.is_simple:
            twin.bias.data = other.weight.data[1]

    def _hook(self, rng, module, root):
        before = module.register_load_state_dict_pre_hook
        after = module.register_load_state_dict_post_hook
        choices = [
            lambda: before(partial(_changing, rng.choice(CHANGES))),
            lambda: before(_keeping),
            lambda: (
                before(_renaming_on_load),
                module.register_state_dict_post_hook(_renaming_on_save),
            ),
            lambda: after(partial(_shifting, module)),
            lambda: after(partial(_looking, module)),
            lambda: after(_excusing),
        ]
        if not self.is_simple:  # these reach parts that may not have had their turn
            choices += [
                lambda: after(partial(_shifting, root)),
                lambda: after(partial(_looking, root)),
                lambda: before(partial(_shifting, root)),
            ]
        rng.choice(choices)()

    def wrapped(self, model):
        # A wrapper's `load_state_dict` would skip the override.
        return self.wrapper(model) if self.wrapper and type(model) is Block else model

    def optimizer(self, model, *, is_source):
        rng = random.Random(self.seed + 2)
        kind = rng.choice(OPTIMIZERS)
        is_named, cut = rng.random() < 0.3, rng.choice([0, 1, 3])
        named = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
        params = named if is_named else [p for _, p in named]
        groups = [{"params": part} for part in (params[:cut], params[cut:]) if part]
        groups[0]["weight_decay"] = 0.1
        optimizer = kind(groups, lr=0.01 if is_source else 5.0)
        if rng.random() < self.hook_rate:
            optimizer.register_load_state_dict_pre_hook(_halving_the_rate)
        return optimizer

    def damaged(self, state):
        """The state dict as files come: older, cast, strided, or not quite of this model."""
        rng = random.Random(self.seed + 3)
        dense = [k for k, v in state.items() if torch.is_tensor(v) and not v.is_sparse]
        owners = [state[key].untyped_storage().data_ptr() for key in dense]
        untied = [key for key, at in zip(dense, owners, strict=True) if owners.count(at) == 1]
        for key in untied:
            if state[key].is_floating_point() and rng.random() < 0.1:
                state[key] = state[key].to(rng.choice([torch.bfloat16, torch.float64]))
            elif state[key].dim() == 2 and rng.random() < 0.1:
                state[key] = state[key].t().contiguous().t()
            elif state[key].dim() == 0 and rng.random() < 0.2:
                state[key] = state[key].reshape(1)
        if rng.random() < 0.2:
            del state._metadata
            for key in [key for key in state if key.endswith("num_batches_tracked")]:
                del state[key]
        if not self.is_simple and untied:
            key = rng.choice(untied)
            fault = rng.choice([None, None, None, "drop", "add", "shape"])
            if fault == "drop" and not key.endswith("table"):  # the optimizer relies on its size
                state.pop(key, None)
            elif fault == "add":
                state[rng.choice([f"{key}_too", f"{key}.deeper"])] = torch.ones(2)
            elif fault == "shape":
                state[rng.choice([k for k in state if "last." in k])] = torch.ones(5, 1)
        return state


class Counting(torch.optim.SGD):
    """Has state of its own, beside the parameters'."""

    steps = 0

    def step(self):
        super().step()
        self.steps += 1
        self.state["total"] = self.steps * 10

    def state_dict(self):
        return {**super().state_dict(), "steps": torch.tensor(self.steps)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"].item()

    def __setstate__(self, state):
        torch.optim.Optimizer.__setstate__(self, state)


def _halving_the_rate(optimizer, state):
    for group in state["param_groups"]:
        group["lr"] /= 2


OPTIMIZERS = [
    torch.optim.AdamW,
    partial(torch.optim.Adam, amsgrad=True),
    partial(torch.optim.SGD, momentum=0.9),
    partial(torch.optim.RMSprop, centered=True, momentum=0.5),
    torch.optim.Adafactor,
    torch.optim.NAdam,
    torch.optim.ASGD,
    partial(Counting, momentum=0.5),
]


def step(optimizer):
    """With gradients that depend on the weights, and one parameter that gets none."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in params[:-1]:
        if not nn.parameter.is_lazy(param):
            param.grad = param.detach().sin() + 2
    optimizer.step()


def contents(model):
    """Every tensor of the model, and all that its loading code has noted."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_real = tensor is not None and not nn.parameter.is_lazy(tensor)
            found[path, name] = tensor.detach().clone() if is_real else None
            found[path, name, "strides"] = is_real and not tensor.is_sparse and tensor.stride()
        found[path] = vars(module).get("seen")
    return found

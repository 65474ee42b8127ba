"""A stream uses again the memory that its consumer has let go, and no other."""

import ctypes
import mmap
import os
import random
import threading
from collections import deque

import numpy
import pytest
import torch

import shardload
from shardload._base.config import KIB, MIB
from shardload._native import arena, page_pool
from shardload._native.page_pool import PagePool
from tests.support.bucket import patient

SMALL = patient(stream_bytes="2MiB")
COUNT, NBYTES = 96, 200 * KIB + 64


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Each tensor is filled with the number in its name."""
    state = {str(n): torch.full((NBYTES,), n, dtype=torch.uint8) for n in range(COUNT)}
    torch.save(state, path := tmp_path_factory.mktemp("pool") / "x.pt")
    return path


@pytest.fixture
def mappings(monkeypatch):
    """Those that pools make."""
    made = []
    monkeypatch.setattr(
        page_pool, "new_mapping", lambda size: made.append(arena.new_mapping(size)) or made[-1]
    )
    return made


def resident(mappings):
    total = 0
    for mapping in mappings:
        flags = (ctypes.c_char * -(-len(mapping) // mmap.PAGESIZE))()
        start = ctypes.byref(ctypes.c_char.from_buffer(mapping))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), flags) == 0
        total += sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE
    return total


def test_dropped_memory_is_used_again_without_going_back_to_the_system(path, monkeypatch):
    was_used, take = [], PagePool.take

    def noting(*arguments):
        was_used.append((memory := take(*arguments))[NBYTES // 2] != 0)
        return memory

    monkeypatch.setattr(PagePool, "take", noting)
    for name, tensor in shardload.stream(path, config=SMALL):
        assert (tensor == int(name)).all()
    assert len(was_used) == COUNT
    assert sum(was_used) > COUNT * 3 // 4


FORMS = {
    "tensor": (lambda t: t, lambda held: held),
    "view": (lambda t: t[5:9], lambda held: held),
    "data": (lambda t: t.data, lambda held: held),
    "numpy": (lambda t: t.numpy()[1:], torch.from_numpy),
    "memoryview": (lambda t: memoryview(t.numpy()), lambda held: torch.tensor(numpy.array(held))),
    "storage": (lambda t: t.untyped_storage(), torch.empty(0, dtype=torch.uint8).set_),
    "part of a storage": (
        lambda t: t.untyped_storage()[64:],
        torch.empty(0, dtype=torch.uint8).set_,
    ),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "shared memory": (lambda t: t.share_memory_(), lambda held: held),
    "saved for backward": (
        lambda t: (torch.ones((), requires_grad=True) * t).grad_fn,
        lambda held: held._saved_other,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_memory_that_is_held_in_any_form_is_left_alone(path, form):
    hold, read = FORMS[form]
    held = {int(n): hold(t) for n, t in shardload.stream(path, config=SMALL) if int(n) % 5 == 0}
    for number, value in held.items():
        assert (read(value) == number).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_tensor_while_the_parent_uses_the_memory_again(path):
    tensors, (wait, go) = shardload.stream(path, config=SMALL), os.pipe()
    name, tensor = next(tensors)
    if not (child := os.fork()):
        os.close(go)
        os.read(wait, 1)
        os._exit(int((tensor.numpy() != int(name)).any()))
    with open(go), open(wait):
        address = tensor.data_ptr()
        del tensor
        later = [(t.data_ptr(), bool((t == int(n)).all())) for n, t in tensors]
    assert os.waitpid(child, 0)[1] == 0
    assert any(abs(at - address) < NBYTES for at, _ in later)
    assert all(is_right for _, is_right in later)


@pytest.mark.parametrize("count", [COUNT, COUNT // 2], ids=["at the end", "left early"])
def test_only_what_is_held_stays_in_memory(path, mappings, count):
    with shardload.stream(path, config=SMALL) as tensors:
        held = [t for n, (_, t) in zip(range(count), tensors, strict=False) if n % 10 == 0]
    assert len(held) * NBYTES <= resident(mappings) <= len(held) * (NBYTES + 2 * mmap.PAGESIZE)
    held.clear()
    assert resident(mappings) == 0


def test_much_that_is_dropped_at_once_goes_back_at_once(path, mappings):
    with shardload.stream(path, config=SMALL) as tensors:
        held = [next(tensors) for _ in range(COUNT * 3 // 4)]
        held.clear()
        assert resident(mappings) <= SMALL.stream_bytes + 2 * arena.HUGE_PAGE


def test_tensors_lie_in_their_pages_as_in_the_file(path):
    starts = {
        name: tensor.untyped_storage()._checkpoint_offset
        for name, tensor in torch.load(path, "meta").items()
    }
    for name, tensor in shardload.stream(path, config=SMALL):
        assert (tensor.data_ptr() - starts[name]) % mmap.PAGESIZE == 0


def test_kept_tensors_share_few_mappings(path, mappings, monkeypatch):
    monkeypatch.setattr(page_pool, "_LEAST_MAPPING_BYTES", 8 * MIB)
    kept = dict(shardload.stream(path, config=SMALL))
    assert len(mappings) == 3
    monkeypatch.setattr(arena, "_MOST_ARENAS", 0)
    again = dict(shardload.stream(path, config=SMALL))
    assert len(mappings) == 3
    assert all(torch.equal(kept[name], again[name]) for name in kept)


@pytest.mark.parametrize("seed", range(5))
def test_no_two_takers_share_a_byte_whichever_thread_drops_them(seed, mappings, monkeypatch):
    monkeypatch.setattr(page_pool, "_LEAST_MAPPING_BYTES", 0)
    pool, chance, held, spoiled = PagePool(4 * MIB), random.Random(seed), [], []
    leaving, is_done = deque(), threading.Event()

    def drop():
        while leaving or not is_done.wait(0.0005) or leaving:
            if leaving:
                mark, array = leaving.popleft()
                spoiled.extend([mark] * bool((array != mark).any()))
                del array

    (thread := threading.Thread(target=drop)).start()
    for step in range(600):
        size, offset = chance.randrange(1, 300 * KIB), chance.randrange(mmap.PAGESIZE)
        held.append((step % 255 + 1, numpy.frombuffer(pool.take(size, offset), numpy.uint8)))
        held[-1][1].fill(held[-1][0])
        while held and chance.random() < 0.48:
            leaving.append(held.pop(chance.randrange(len(held))))
        pool.keep_at_most(chance.choice([0, MIB, 8 * MIB]))
    leaving.extend(held)
    held.clear()
    pool.close()
    is_done.set()
    thread.join()
    assert (spoiled, resident(mappings)) == ([], 0)

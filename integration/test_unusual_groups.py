"""Groups that are not gloo's, and ranks that can reach only the group's store."""

import datetime
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardload
from integration.support.ranks import Ranks

SAVED = {"a": torch.arange(4.0), "b": torch.arange(5.0)}
TIMEOUT = datetime.timedelta(seconds=20)


@pytest.fixture
def path(tmp_path):
    torch.save(SAVED, tmp_path / "x.pt")
    return str(tmp_path / "x.pt")


def test_a_group_written_in_python_loads(path):
    def load():
        from torch.testing._internal.distributed import multi_threaded_pg

        def as_rank(rank):
            dist.init_process_group("threaded", rank=rank, world_size=2, store=store)
            assert shardload.load_shard(path, split="replicate")["b"].tolist() == [*range(5)]
            return list(shardload.load_shard(path))

        dist.destroy_process_group()
        multi_threaded_pg._install_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
        store = dist.HashStore()
        with ThreadPoolExecutor(2) as pool:
            return sorted(pool.map(as_rank, range(2)))

    with Ranks(1) as process:
        assert process.run(load) == [[["a"], ["b"]]]


def test_a_fake_group_is_refused_and_not_waited_for(path):
    def load():
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 - registers it

        dist.destroy_process_group()
        dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
        with mock.patch("shardload._distributed.group_channel._CONNECT_S", 0.1):
            shardload.load_shard(path)

    with Ranks(1) as process, pytest.raises(shardload.WorldError, match="only 1 of 2"):
        process.run(load)


def test_rank_0_may_take_the_store_away_as_soon_as_its_load_returns(path):
    def load(port):
        from shardload._distributed import links

        def late(self, peer, receive=links.StoreLinks.receive):
            time.sleep(0.02 * rank)
            return receive(self, peer)

        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", TIMEOUT, 2, rank)
        with (
            mock.patch.object(links.SocketLinks, "open", side_effect=ConnectionRefusedError),
            mock.patch.object(links.StoreLinks, "receive", late),
        ):
            names = list(shardload.load_shard(path))
        return names if rank else os._exit(0)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Ranks(2) as processes:
        assert processes.run(load, port) in ([None, ["a"]], [None, ["b"]])

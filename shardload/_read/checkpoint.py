"""The opened checkpoint, which every call, command and plug-in goes through."""

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from shardload._base.errors import UnsafeCheckpointError, release_frames
from shardload._base.pausing import gc_paused
from shardload._distributed.channel import Channel
from shardload._formats.pickles.allowlist import refusal_of
from shardload._formats.reader import read_manifest
from shardload._memory.allocation import Allocation
from shardload._memory.mapping import mapped_targets
from shardload._memory.scaling import apply_scales
from shardload._planning.checking import demands_to_verify, require_checksums
from shardload._planning.dequantization import Quantization
from shardload._planning.selection import Selected, select
from shardload._planning.splits import Split, share_of
from shardload._read.agreement import require_agreement
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._read.report import Report
from shardload._read.restarts import Restarts, doubting
from shardload._read.session import Session
from shardload._read.settings_files import settings_beside
from shardload._rebuild.resolver import Resolver
from shardload._types.manifest import Manifest
from shardload._types.work import NOWHERE, Demand, Share

T = TypeVar("T")
# Called before the manifest is read, to say what may be got ready meanwhile.
HeadStart = Callable[[HeadStartSource], object] | None


class Loaded(NamedTuple):
    share: Share
    targets: list[torch.Tensor]
    report: Report


class Checkpoint:
    """One version of a checkpoint, and one rank's connections to it. Get one from `run`.

    Every rank of the channel makes each call that reads.
    """

    def __init__(
        self,
        options: LoadOptions,
        channel: Channel,
        source: HeadStartSource,
        manifest: Manifest,
        attempt: "_Attempt | None" = None,
    ) -> None:
        self.options, self.channel, self.source, self.manifest = options, channel, source, manifest
        self._attempt = attempt
        self.quantization: Quantization | None = None  # known if it is to be dequantized
        self._retries = source.retries + attempt.earlier_retries() if attempt else 0

    @cached_property
    def selected(self) -> Selected:
        """As the caller's filters, prefixes and dtype show it."""
        return self.select(self.manifest.disputed)

    def select(self, wanted: Collection[str]) -> Selected:
        """Raises if the ranks that saved it had different values under a name in `wanted`."""
        manifest = self.manifest
        if others := manifest.disputed.keys() - wanted:
            disputed = {name: why for name, why in manifest.disputed.items() if name not in others}
            manifest = replace(manifest, disputed=disputed)
        with gc_paused():
            selected = select(
                manifest, self.options.selection, self.options.config, self.quantization
            )
        if self.options.reading.required:
            require_checksums(selected)
        return selected

    def settings(self, name: str) -> dict[str, Any] | None:
        """A JSON file beside the weights, if there is one. Rank 0 reads it for all."""
        return self.channel.from_leader(lambda: settings_beside(self.source, self.manifest, name))

    def open_another(self, options: LoadOptions) -> "Checkpoint":
        """One that is closed, and started again, together with this one."""
        assert self._attempt is not None
        with self.channel.sharing_errors():
            return self._attempt.open(options)

    def require_allowed(self, built: Any) -> None:
        """Hold a tree against the allow-list, unless the caller has opted out of it."""
        manifest = self.manifest
        if not manifest.all_is_allowed and (refusal := refusal_of(manifest.uri, built)):
            if manifest.part_of:
                whole = f"{manifest.uri} is {manifest.part_of}"
                refusal = UnsafeCheckpointError(f"{whole}. On its own: {refusal}")
            with doubting(self.source):
                raise refusal

    def resolver(self, built: Any, unpickler: Any = pickle.Unpickler) -> Resolver:
        """For building nodes of `built`. Get it before reading, since it may refuse them."""
        self.require_allowed(built)
        return Resolver(self.manifest.uri, self.options.reading.weights_only, unpickler)

    def take_retries(self) -> int:
        """Those that opening it took. Only one report may count them."""
        retries, self._retries = self._retries, 0
        return retries

    def session(self, devices: Iterable[torch.device]) -> Session:
        return Session(self.options, self.source, self.manifest, devices, self.take_retries())

    def allocate(self, demand: Demand, devices: Sequence[torch.device], **how: Any) -> Allocation:
        """`how` goes to `Allocation`."""
        options = self.options
        return Allocation(
            self.manifest,
            demand,
            devices,
            cache=options.cache,
            cache_context=(options.location.realm, options.reading.checksum_keyword),
            reserve=self.source.take_reserve(),
            **how,
        )

    def read(self, allocation: Allocation, skipped: Collection[int], device: str) -> Report:
        """Fill the allocation's targets. Returns once all ranks' bytes have passed validation.

        Of the records in `skipped`, only the wanted bytes are read. `device` is for the report.
        """
        with self.session(allocation.devices) as session:
            report = session.read(self.channel, allocation, skipped, device)
        apply_scales(allocation.demand.items, allocation.targets)
        allocation.commit(report.checksum)
        return report

    def load(
        self, split: Split, device_for: Callable[[str], torch.device], *, mmap: bool = False
    ) -> Loaded:
        """This rank's share, in new memory. `device_for` gets each tensor's saved device."""
        share = share_of(self.selected, self.channel.size, self.channel.rank, split)
        demand = share.demand
        devices = [device_for(target.location) for target in demand.targets]
        mapped = mapped_targets(self.manifest, demand, devices) if mmap else {}
        allocation = self.allocate(demand, devices, given=mapped, filled=frozenset(mapped))
        if mapped and self.options.reading.checksum:
            checked = [w._replace(target=NOWHERE) for w in demand.items if w.target in mapped]
            allocation.demand = Demand(demand.targets, [*allocation.demand.items, *checked])
        shown = ",".join(sorted(map(str, set(devices) or {device_for("cpu")})))
        report = self.read(allocation, self.selected.skipped, shown)
        return Loaded(share, allocation.targets, report)

    def verify(self, records: Collection[int]) -> Report:
        """Read and check these records, and keep nothing."""
        demands = demands_to_verify(self.manifest.records, records, self.channel.size)
        return self.read(Allocation(self.manifest, demands[self.channel.rank], []), (), "cpu")


class _Attempt(ExitStack):
    def __init__(self, channel: Channel, restarts: Restarts) -> None:
        super().__init__()
        self._channel, self._restarts = channel, restarts
        self._opened = 0

    def earlier_retries(self) -> int:
        """The restarts so far count for the first checkpoint that it opens."""
        return self._restarts.retries if self._opened == 1 else 0

    def open(
        self,
        options: LoadOptions,
        same: Mapping[str, object] | None = None,
        head_start: HeadStart = HeadStartSource.expect_load,
    ) -> Checkpoint:
        """Rank 0 reads the manifest for all."""
        channel = self._channel
        options = replace(options, reading=self._restarts.reading(options.reading))
        checksum = options.reading.checksum_keyword
        source = self.enter_context(HeadStartSource(options.location, options.config, checksum))
        require_agreement(channel, options, same or {})
        if head_start and not options.reading.fresh:
            source.may_read_ahead = channel.size == 1 and not options.selection.is_filtered
            head_start(source)

        def read() -> Manifest:
            with doubting(source):
                return read_manifest(source, options.reading)

        manifest = channel.from_leader(read)
        self._restarts.compare(self._opened, manifest)
        self._opened += 1
        checkpoint = Checkpoint(options, channel, source, manifest, self)
        if options.selection.dequantize:
            checkpoint.quantization = Quantization.of(checkpoint.settings("config.json") or {})
        return checkpoint


def attempts(
    options: LoadOptions,
    channel: Channel,
    use: Callable[[Checkpoint], Iterable[T]],
    same: Mapping[str, object] | None = None,
    head_start: HeadStart = HeadStartSource.expect_load,
) -> Iterator[T]:
    """Open the checkpoint, and yield what `use` yields. After a `Restart`, do both again.

    Whatever one rank raises, all do. `same` holds the keywords on which the ranks must agree.
    """
    restarts = Restarts(options.config.retries)

    def attempt() -> Iterator[T]:
        with channel.sharing_errors():
            with _Attempt(channel, restarts) as opened:
                yield from use(opened.open(options, same, head_start))
            channel.vote()

    try:
        with channel.sharing_errors():
            yield from restarts.repeat(attempt)
    except BaseException as failure:
        release_frames(failure)
        raise


def run(
    options: LoadOptions,
    channel: Channel,
    use: Callable[[Checkpoint], T],
    same: Mapping[str, object] | None = None,
    head_start: HeadStart = HeadStartSource.expect_load,
) -> T:
    """`attempts`, for a function that returns its result. It must be safe to call again."""
    *_, result = attempts(options, channel, lambda opened: [use(opened)], same, head_start)
    return result

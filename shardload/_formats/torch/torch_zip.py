"""The zip that `torch.save` writes: `data.pkl`, and one `data/N` record for each storage."""

from typing import Any

from shardload._base.errors import (
    CorruptCheckpointError,
    UnsupportedFormatError,
    damaged,
    past_limit,
)
from shardload._base.pausing import gc_paused
from shardload._base.text import listed, quoted
from shardload._formats import byte_order
from shardload._formats.cached_file import PROBE_BYTES, CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.machine import OutOfOpcodes, Truncated
from shardload._formats.pickles.tensors import TensorMachine, parsing
from shardload._formats.torch import torch_pickle
from shardload._formats.torch.zip_directory import (
    DEFLATED,
    MARK_AT,
    Archive,
    ZipEntry,
    mark_of,
    shown,
)
from shardload._types.manifest import Record

_PICKLE = b"data.pkl"
_MARKERS = (b"byteorder", b".storage_alignment")
_PROGRAM = b"constants.pkl"
# What torch writes besides `data/N`.
_KNOWN = {
    *(_PICKLE, *_MARKERS, _PROGRAM),
    *(b"version", b".format_version", b".data/version", b".data/serialization_id"),
}
_LONGEST_MARKER = 1024
_MOST_ALIGNMENT = 32768  # padding must fit a 16-bit length
_OPCODES_PER_BYTE = 8  # deflated, real pickles have under 3
_BYTES_PER_OPCODE = 256  # of memory, at worst


def matches(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6"))


def prefetch(builder: ManifestBuilder, cached: CachedFile) -> None:
    archive = Archive(builder, cached, 0, cached.size, PROBE_BYTES)
    archive.prefetch(_description(builder, archive, _folder(archive)))


def description_of(builder: ManifestBuilder, cached: CachedFile) -> dict[bytes, bytes]:
    """By name, torch's records that hold no tensor. Empty for a zip of other files."""
    archive = Archive(builder, cached, 0, cached.size, PROBE_BYTES)
    try:
        folder = _folder(archive)
    except UnsupportedFormatError:
        return {}
    names = sorted(folder + name for name in _KNOWN if folder + name in archive.entries)
    entries = [archive.entries[name] for name in names]
    for entry in entries:
        largest = max(entry.nbytes, entry.room_end - entry.header)
        builder.allow_bytes(archive.name, shown(entry.name), largest, "max_pickle_bytes")
    archive.prefetch(entries)
    return {e.name: archive.contents(e, check=builder.reading.checksum) for e in entries}


def saved_name(record: Record) -> str:
    """The stem of the path that `torch.save` was given, which names the folder in its zip."""
    return record.expected_header[4:].partition(b"/data/")[0].decode(errors="replace")


def is_checked(builder: ManifestBuilder, first_record: int) -> bool:
    """Whether the pickle passed its CRC, for the file whose records begin there."""
    records = builder.records[first_record : first_record + 1]
    return builder.reading.checksum and any(record.crc is not None for record in records)


def read(builder: ManifestBuilder, cached: CachedFile) -> Any:
    return read_embedded(builder, cached, 0, cached.size, PROBE_BYTES)


def read_embedded(
    builder: ManifestBuilder, cached: CachedFile, start: int, stop: int, tail_bytes: int
) -> Any:
    archive = Archive(builder, cached, start, stop, tail_bytes)
    name, entries, folder = cached.name, archive.entries, _folder(archive)
    if folder + _PROGRAM in entries:
        raise UnsupportedFormatError(
            f"{name} is a TorchScript program, not a checkpoint. Open it with torch.jit.load, "
            "and save its state_dict() if you need the weights."
        )
    pickled, *leading = _description(builder, archive, folder)
    archive.prefetch([pickled, *leading])
    # A record that may be absent would be missed if its name were damaged.
    archive.confirm_names([*leading, *_strangers(archive, folder)])
    markers = _read_markers(builder, archive, folder)

    machine = torch_pickle.new_machine(builder)
    root = _unpickle(builder, archive, pickled, machine)
    torch_pickle.admit(builder, name, machine)

    byteorder = markers.get(b"byteorder")
    if byteorder not in (None, b"little", b"big"):
        raise damaged(name, f"its byteorder is {shown(byteorder)}, not 'little' or 'big'")
    alignment = markers.get(b".storage_alignment", b"").strip()
    known = alignment.isdigit() and 0 < int(alignment) <= _MOST_ALIGNMENT
    # torch.serialization.set_crc32_options(False) writes 0 for every record.
    _add_records(
        builder, archive, folder, machine, int(alignment) if known else 64, pickled.crc != 0
    )
    order = (
        byteorder.decode() if byteorder else byte_order.of_unmarked_zip(builder.reading.byteorder)
    )
    torch_pickle.mark_swaps(builder, name, machine, order)
    return root


def _unpickle(
    builder: ManifestBuilder, archive: Archive, pickled: ZipEntry, machine: TensorMachine
) -> Any:
    data = archive.contents(pickled, check=builder.reading.checksum)
    # An opcode costs far more time and memory than a byte, so they too are held to the file's size.
    limit, earned = builder.config.max_pickle_bytes, pickled.stored_bytes * _OPCODES_PER_BYTE
    allowed = earned + limit // _BYTES_PER_OPCODE - builder.inflated_opcodes
    has_passed = builder.reading.checksum and pickled.crc != 0
    try:
        with parsing(
            archive.name, "data.pkl", is_checked=has_passed, unless_checked=CorruptCheckpointError
        ):
            root, _ = machine.run(data, 0, allowed)
    except Truncated:
        raise damaged(archive.name, "data.pkl ends early") from None
    except OutOfOpcodes:
        what = f"its pickle inflates from {pickled.stored_bytes} bytes to over {allowed} opcodes"
        raise past_limit(archive.name, what, "max_pickle_bytes", limit) from None
    builder.inflated_opcodes += max(0, machine.opcodes - earned)
    return root


def _folder(archive: Archive) -> bytes:
    """The folder that holds the records. Others, such as __MACOSX, are ignored."""
    pickles = [n for n in archive.entries if n.endswith(b"/" + _PICKLE)]
    pickles = [n for n in pickles if not n.startswith(b"__MACOSX/")]
    if len(pickles) > 1:
        pickles = [n for n in pickles if n.count(b"/") == 1] or pickles
    if len(pickles) == 1:
        return pickles[0].removesuffix(_PICKLE)
    if any(name.endswith(b"/version") for name in archive.entries):
        archive.confirm_names(list(archive.entries.values()))  # one may be the pickle's, damaged
    if _PICKLE in archive.entries:
        raise UnsupportedFormatError(
            f"{archive.name} has its records at the top of the zip, not inside a folder. "
            "Zip the folder itself, not its contents."
        )
    names = [name.decode(errors="replace") for name in pickles or archive.entries]
    raise UnsupportedFormatError(
        f"{archive.name} is a zip of other files, not one checkpoint: it holds "
        f"{listed(names) or 'nothing'}. Unzip it, and load the checkpoint inside."
    )


def _description(builder: ManifestBuilder, archive: Archive, folder: bytes) -> list[ZipEntry]:
    """The pickle, then the small entries before the first tensor, which share its request."""
    pickled = archive.entries[folder + _PICKLE]
    if pickled.method != DEFLATED:  # a size that is damaged is no reason to raise a limit
        archive.require_readable(pickled)
    largest = max(pickled.nbytes, pickled.room_end - pickled.header)
    builder.allow_bytes(archive.name, "its pickle", largest, "max_pickle_bytes")
    leading: list[ZipEntry] = []
    for entry in archive.entries.values():
        if entry.name.startswith(folder + b"data/") or len(leading) > 16:
            break
        if entry.room_end - entry.header <= _MOST_ALIGNMENT + _LONGEST_MARKER:
            leading.append(entry)
    return [pickled, *leading]


def _strangers(archive: Archive, folder: bytes) -> list[ZipEntry]:
    """The entries whose names torch would not write. It mostly wrote all, so there are none."""
    known, data = {folder + name for name in _KNOWN}, folder + b"data/"
    return [
        entry
        for name, entry in archive.entries.items()
        if not (name.startswith(data) and name[len(data) :].isdigit()) and name not in known
    ]


def _read_markers(builder: ManifestBuilder, archive: Archive, folder: bytes) -> dict[bytes, bytes]:
    found = {name: archive.entries.get(folder + name) for name in _MARKERS}
    markers = {name: entry for name, entry in found.items() if entry}
    for name, entry in markers.items():
        if max(entry.nbytes, entry.stored_bytes) > _LONGEST_MARKER:
            raise damaged(archive.name, f"its {shown(name)} record has {entry.nbytes} bytes")
    check = builder.reading.checksum
    return {name: archive.contents(entry, check=check) for name, entry in markers.items()}


def _add_records(
    builder: ManifestBuilder,
    archive: Archive,
    folder: bytes,
    machine: TensorMachine,
    alignment: int,
    has_crcs: bool,
) -> None:
    entries = []
    for key, storage in machine.storages.items():
        entry = archive.entries.get(folder + b"data/" + key.encode(errors="surrogatepass"))
        if entry is None:
            raise damaged(archive.name, f"record {quoted('data/' + key)} is missing")
        if entry.nbytes != storage.nbytes:
            raise damaged(
                archive.name,
                f"record {quoted('data/' + key)} has {entry.nbytes} bytes, "
                f"but its tensor needs {storage.nbytes}",
            )
        archive.require_readable(entry)
        entries.append(entry)
    offsets = archive.data_offsets(entries, alignment)
    base, file = archive.start, archive.cached.index
    described = zip(machine.storages.items(), entries, offsets, strict=True)
    with gc_paused():
        builder.records += (
            Record(
                file,
                f"data/{key}",
                base + at,
                entry.nbytes,
                entry.crc if has_crcs else None,
                mark_of(entry, at),
                base + entry.header + MARK_AT,
                entry.stored_bytes if entry.method == DEFLATED else None,
                1,
                storage.location,
            )
            for (key, storage), entry, at in described
        )

"""The zip that `torch.save` writes: `data.pkl`, and one `data/N` record for each storage."""

from typing import Any

from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.text import listed, quoted
from shardload._formats import byte_order, torch_pickle
from shardload._formats.cached_file import PROBE_BYTES, CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.machine import Truncated
from shardload._formats.pickles.tensors import TensorMachine, parsing
from shardload._formats.zip_directory import DEFLATED, MARK_AT, Archive, Entry, mark_of, shown
from shardload._types.manifest import Record

_PICKLE = b"data.pkl"
_MARKERS = (b"byteorder", b".storage_alignment")
_LONGEST_MARKER = 1024
_MOST_ALIGNMENT = 32768  # padding must fit a 16-bit length


def read(builder: ManifestBuilder, cached: CachedFile) -> Any:
    return read_embedded(builder, cached, 0, cached.size, PROBE_BYTES)


def read_embedded(
    builder: ManifestBuilder, cached: CachedFile, start: int, stop: int, tail_bytes: int
) -> Any:
    archive = Archive(builder, cached, start, stop, tail_bytes)
    name, entries, folder = cached.name, archive.entries, _folder(archive)
    if folder + b"constants.pkl" in entries:
        raise UnsupportedFormatError(
            f"{name} is a TorchScript program, not a checkpoint. Open it with torch.jit.load, "
            "and save its state_dict() if you need the weights."
        )
    pickled = entries[folder + _PICKLE]
    largest = max(pickled.nbytes, pickled.room_end - pickled.header)
    builder.allow_bytes(name, "its pickle", largest, "max_pickle_bytes")
    markers = _read_markers(builder, archive, folder, pickled)

    machine = torch_pickle.new_machine(builder)
    data = archive.contents(pickled, check=builder.reading.checksum)
    try:
        with parsing(name, "data.pkl"):
            root, _ = machine.run(data)
    except Truncated:
        raise damaged(name, "data.pkl ends early") from None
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


def _folder(archive: Archive) -> bytes:
    """The folder that holds the records. Others, such as __MACOSX, are ignored."""
    pickles = [n for n in archive.entries if n.endswith(b"/" + _PICKLE)]
    pickles = [n for n in pickles if not n.startswith(b"__MACOSX/")]
    if len(pickles) > 1:
        pickles = [n for n in pickles if n.count(b"/") == 1] or pickles
    if len(pickles) == 1:
        return pickles[0].removesuffix(_PICKLE)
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


def _read_markers(
    builder: ManifestBuilder, archive: Archive, folder: bytes, pickled: Entry
) -> dict[bytes, bytes]:
    # Everything before the first tensor comes in one request with the pickle. Its headers are
    # compared with the directory, which has no checksum: a bad name there could hide `byteorder`.
    leading: list[Entry] = []
    for entry in archive.entries.values():
        if entry.name.startswith(folder + b"data/") or len(leading) > 16:
            break
        if entry.room_end - entry.header <= _MOST_ALIGNMENT + _LONGEST_MARKER:
            leading.append(entry)
    found = {name: archive.entries.get(folder + name) for name in _MARKERS}
    markers = {name: entry for name, entry in found.items() if entry}
    for name, entry in markers.items():
        if max(entry.nbytes, entry.stored_bytes) > _LONGEST_MARKER:
            raise damaged(archive.name, f"its {shown(name)} record has {entry.nbytes} bytes")
    archive.prefetch([pickled, *leading])
    for entry in leading:
        archive.read_offset(entry)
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
    for (key, storage), entry, at in zip(machine.storages.items(), entries, offsets, strict=True):
        builder.records.append(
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
        )

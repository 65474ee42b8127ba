"""The `shardload` command. Each command imports what it needs, so that --help is instant."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import shardload
from shardload._base.text import printable
from shardload._cli import arguments as arg

if TYPE_CHECKING:
    from shardload._read.report import Report

app = typer.Typer(
    help="Load one PyTorch checkpoint onto many workers, fast and verified.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@contextmanager
def _plain_errors(
    as_json: bool, exit_code: int = 1, more: dict[str, Any] | None = None
) -> Iterator[None]:
    """`more` joins an error's JSON."""
    try:
        yield
    except (shardload.ShardloadError, OSError, ImportError) as error:
        tensors = getattr(error, "tensors", ())
        if as_json:
            described = {"error": type(error).__name__, "message": str(error)}
            _print_json({**described, "damaged_tensors": list(tensors), **(more or {})})
        lines = [f"error: {error}", *(f"damaged: {name}" for name in tensors)]
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        raise typer.Exit(exit_code) from None
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from None


@contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: object, *_: object) -> None:
        print(printable(f"warning: {message}"), file=sys.stderr)

    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _print_json(value: dict[str, Any]) -> None:
    print(json.dumps({"format_version": 1, **value}, indent=2))


def _print_report(report: "Report", as_json: bool, trace: Path | None) -> None:
    if trace:
        report.save_trace(trace)
    if as_json:
        _print_json(report.to_dict())
    else:
        print(report)


def _source(config: Path | None, storage: list[str] | None) -> dict[str, Any]:
    return {"config": arg.read_config(config), "storage_options": arg.storage_options(storage)}


def _dtype(name: arg.FloatName | None) -> Any:
    import torch

    return name and getattr(torch, name)


# Only `load` builds a checkpoint's objects, so in the others weights_only=False runs no code.


@app.command()
def inspect(
    uri: arg.Uri,
    everything: Annotated[
        bool, typer.Option("--all", help="List every tensor, and check every step.")
    ] = False,
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Show a checkpoint's format and tensors, or a run's steps, without reading their data."""
    source = _source(config, storage)
    described: dict[str, Any] = {}
    with _plain_errors(as_json, more=described):
        from shardload._cli import contents, steps

        manifest, run = steps.inspect(uri, everything=everything, **source)
        described |= (contents.describe(manifest) if manifest else {}) | run.described
        if not as_json and manifest:
            contents.show(described, everything=everything)
        if not as_json and run.described:
            steps.show(run.described)
        if run.error and not manifest:
            raise run.error
        if as_json:
            _print_json(described)


@app.command()
def plan(
    uri: arg.Uri,
    world: arg.MaybeWorld = None,
    device_memory: Annotated[
        int | None,
        typer.Option(parser=arg.size, metavar="SIZE", help="Find the smallest world that fits."),
    ] = None,
    split: arg.Split = arg.SplitName.records,
    include: arg.Include = None,
    exclude: arg.Exclude = None,
    dtype: arg.Dtype = None,
    dequantize: arg.Dequantize = False,
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Show what each worker would read and hold."""
    if world is None and device_memory is None:
        raise typer.BadParameter("give --world, --device-memory or both")
    source = _source(config, storage)
    with _plain_errors(as_json):
        from shardload._cli import bars

        choice = {"include": include, "exclude": exclude, "dtype": _dtype(dtype)}
        selected = bars.selected_of(uri, dequantize=dequantize, **choice, **source)
        described = bars.describe(selected, split.value, world, device_memory, source["config"])
        if as_json:
            _print_json(described)
        else:
            bars.show(described)


@app.command()
def verify(
    uri: arg.Uri,
    world: arg.MaybeWorld = None,
    include: arg.Include = None,
    exclude: arg.Exclude = None,
    require_checksum: arg.RequireChecksum = False,
    trace: arg.Trace = None,
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Read and check every tensor in bounded memory, and name the damaged ones."""
    source = _source(config, storage)
    with _plain_errors(as_json):
        source["checksum"] = "required" if require_checksum else True
        report = shardload.verify(
            uri, world, include=include, exclude=exclude, weights_only=False, **source
        )
        _print_report(report, as_json, trace)
        if report.checksum != "verified":
            print("note: all bytes arrived, but not all have a checksum to match", file=sys.stderr)


@app.command()
def load(
    uri: arg.Uri,
    world: arg.World = 1,
    split: arg.Split = arg.SplitName.records,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    include: arg.Include = None,
    exclude: arg.Exclude = None,
    dtype: arg.Dtype = None,
    dequantize: arg.Dequantize = False,
    byteorder: arg.ByteOrder = None,
    trust: Annotated[
        bool, typer.Option("--no-weights-only", help="Let the checkpoint run any code.")
    ] = False,
    require_checksum: arg.RequireChecksum = False,
    trace: arg.Trace = None,
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Load onto Ray workers, print the report, and release them."""
    options = _source(config, storage)
    options["checksum"] = "required" if require_checksum else True
    options |= {"split": split.value, "byteorder": byteorder and byteorder.value}
    with _plain_errors(as_json):
        options |= {"include": include, "exclude": exclude, "dtype": _dtype(dtype)}
        options["dequantize"] = dequantize
        with shardload.load_distributed(
            uri, world, device=device, weights_only=not trust, **options
        ) as checkpoint:
            _print_report(checkpoint.report, as_json, trace)


@app.command()
def export(
    source: arg.Uri,
    folder: Annotated[str, typer.Argument(help="A path, or an s3:// or gs:// URI, to write into.")],
    include: arg.Include = None,
    exclude: arg.Exclude = None,
    strip_prefix: arg.StripPrefix = "",
    dtype: arg.Dtype = None,
    dequantize: arg.Dequantize = False,
    max_shard_size: Annotated[
        int, typer.Option(parser=arg.size, metavar="SIZE", help="A larger tensor gets its own.")
    ] = "5GB",  # type: ignore[assignment]
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Write any checkpoint as safetensors shards with a Hugging Face index, in bounded memory."""
    options = _source(config, storage)
    options |= {"include": include, "exclude": exclude, "strip_prefix": strip_prefix}
    with _plain_errors(as_json), _plain_warnings():
        from shardload._cli import export

        options |= {"dtype": _dtype(dtype), "max_shard_size": max_shard_size}
        done = shardload.export(source, folder, dequantize=dequantize, **options)
        (_print_json if as_json else export.show)(done.to_dict())


@app.command()
def diff(
    a: arg.Uri,
    b: arg.Uri,
    include: arg.Include = None,
    exclude: arg.Exclude = None,
    strip_prefix: arg.StripPrefix = "",
    add_prefix: Annotated[str, typer.Option(help="Then put this in front of them.")] = "",
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Compare two checkpoints. Exits with 0 if equal, 1 if not, and 2 on trouble.

    To compare a checkpoint with its export, give the filters and the prefix that made the export.
    """
    options = _source(config, storage)
    options |= {"include": include, "exclude": exclude}
    with _plain_errors(as_json, exit_code=2), _plain_warnings():
        from shardload._cli import diff

        found = shardload.diff(a, b, strip_prefix=strip_prefix, add_prefix=add_prefix, **options)
        (_print_json if as_json else diff.show)(found.to_dict())
    raise typer.Exit(0 if found.equal else 1)


@app.command()
def snapshot(
    uri: Annotated[str, typer.Argument(help="A folder: a path, or an s3://, gs:// or hf:// URI.")],
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="Of each weights file, take only the header.")
    ] = False,
    require_checksum: arg.RequireChecksum = False,
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Make a checked copy of a folder in the cache, or find it there, and print its path."""
    options = _source(config, storage)
    options["checksum"] = "required" if require_checksum else True
    with _plain_errors(as_json):
        path = shardload.snapshot(uri, weights=not no_weights, **options)
        if as_json:
            _print_json({"path": str(path)})
        else:
            print(path)


@app.command()
def bench(
    uri: arg.Uri,
    sample: Annotated[
        int, typer.Option(parser=arg.size, metavar="SIZE", help="How much to read in each trial.")
    ] = "1GiB",  # type: ignore[assignment]
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Try request sizes and concurrencies on your store, and print the best as a config."""
    source = _source(config, storage)
    with _plain_errors(as_json):
        from shardload._cli import trials

        described = trials.run(uri, sample, source["storage_options"], source["config"])
        if as_json:
            _print_json(described)
        else:
            trials.show(described)


@app.command()
def demo(
    world: arg.World = 2,
    size: Annotated[
        int, typer.Option("--size", parser=arg.size, metavar="SIZE", help="Of the checkpoint.")
    ] = "256MiB",  # type: ignore[assignment]
    as_json: arg.Json = False,
    config: arg.ConfigFile = None,
    storage: arg.Storage = None,
) -> None:
    """Load a checkpoint from a built-in S3 server onto a local Ray, then save and resume a run."""
    source = _source(config, storage)
    with _plain_errors(as_json):
        from shardload._demo import tour

        def say(line: str) -> None:
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

        report = tour.run(world, size, source["storage_options"], source["config"], say)
        if as_json:
            _print_json(report.to_dict())


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="shardload")

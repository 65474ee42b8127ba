"""The arguments that the commands share. Nothing here imports torch."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from shardload._base.config import Config
from shardload._base.text import parse_size, quoted


class SplitName(enum.StrEnum):
    records = enum.auto()
    ordered = enum.auto()
    rows = enum.auto()
    replicate = enum.auto()


class FloatName(enum.StrEnum):
    float16 = enum.auto()
    bfloat16 = enum.auto()
    float32 = enum.auto()
    float64 = enum.auto()


class ByteOrderName(enum.StrEnum):
    little = enum.auto()
    big = enum.auto()


def size(text: str | int) -> int:
    try:
        return parse_size(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Uri = Annotated[str, typer.Argument(help="A path, or an s3://, gs://, https:// or hf:// URI.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A YAML file of settings.")]
Storage = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        "-o",
        metavar="KEY=VALUE",
        help="An option for fsspec, such as anon=true or client_kwargs.region_name=eu-west-1.",
    ),
]
World = Annotated[int, typer.Option(min=1, help="How many workers.")]
MaybeWorld = Annotated[int | None, typer.Option(min=1, help="How many workers.")]
Split = Annotated[SplitName, typer.Option(help="How to divide the tensors.")]
Include = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these tensors.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Not these tensors.")]
StripPrefix = Annotated[str, typer.Option(help="Take this off the front of names.")]
Dtype = Annotated[FloatName | None, typer.Option(help="Cast floating tensors to this.")]
Dequantize = Annotated[
    bool, typer.Option("--dequantize", help="Multiply FP8 codes by their scales.")
]
ByteOrder = Annotated[ByteOrderName | None, typer.Option(help="For a file with no mark.")]
RequireChecksum = Annotated[
    bool,
    typer.Option(
        "--require-checksum", help="Read whatever it takes to verify, and fail if nothing can."
    ),
]
Trace = Annotated[Path | None, typer.Option(help="Write the reads here, as a Chrome trace.")]

# These are text even when they look like numbers.
_ALWAYS_TEXT = {"key", "secret", "token", "profile", "project", "username", "password"}


def read_config(path: Path | None) -> Config:
    try:
        return Config.from_file(path) if path else Config()
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--config") from None


def storage_options(pairs: list[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        *outer, last = name.strip().split(".")
        if not equals or not last:  # the text is not shown: it may be a secret
            raise typer.BadParameter("write it as KEY=VALUE", param_hint="--storage-option")
        section = options
        for part in outer:
            if not isinstance(section := section.setdefault(part, {}), dict):
                raise typer.BadParameter(f"{quoted(part)} is set twice", param_hint="-o")
        section[last] = text if last in _ALWAYS_TEXT or "headers" in outer else _value(text)
    return options


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text

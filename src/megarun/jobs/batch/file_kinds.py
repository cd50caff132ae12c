"""Names a file that is not plain text by its first bytes, so that advice fits it."""

from pathlib import Path

GZIP = b"\x1f\x8b"
PARQUET = b"PAR1\x15"
HEAD_BYTES = 16

_TOKENISED = "Megatron's tokenised data; for its loss, run: megarun eval MODEL --data {prefix}"
_UNPACK = "compressed with {}; unpack it first"
_KINDS = {
    GZIP: "compressed with gzip; unpack it, or give it to megarun batch",
    PARQUET: "a Parquet table; give it to megarun batch",
    b"MMIDIDX\0": _TOKENISED,
    b"PK\3\4": "a ZIP archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    b"ARROW1": "an Arrow table; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow table; save it as Parquet",
    b"\x28\xb5\x2f\xfd": _UNPACK.format("zstd"),
    b"\xfd7zXZ": _UNPACK.format("xz"),
    b"BZh91AY": _UNPACK.format("bzip2"),
    b"%PDF-": "a PDF document; save its text as UTF-8",
}


def describe_binary(name: str, head: bytes) -> str | None:
    """`NAME is ...; do this`, or None for what may be text."""
    prefix = name.removesuffix(".bin").removesuffix(".idx")
    kind = next((kind for start, kind in _KINDS.items() if head.startswith(start)), None)
    if name.endswith(".bin") and (b"\0" in head or Path(f"{prefix}.idx").is_file()):
        kind = kind or _TOKENISED
    return kind and f"{name} is {kind.format(prefix=prefix)}"

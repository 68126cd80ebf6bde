"""A file of many trees, which is written and read one tree at a time.

It is a safetensors file of one tensor of bytes. In that, each piece is its length, its checksum,
and a safetensors file of its own. The library itself would want all of it in memory at once.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from memtape import __version__
from memtape.store.atomic import replacing
from memtape.store.storage import FORMAT, Damaged, reading, require_format
from memtape.store.trees import decode_tree, encode_tree

_LENGTH, _PREFIX = struct.Struct("<Q"), struct.Struct("<QI")
_HEADER_BYTES = 248


def write_pieces(path: Path, trees: Iterable[Any]) -> None:
    with replacing(path) as file:
        start = file.seek(_LENGTH.size + _HEADER_BYTES)
        for tensors, data in map(encode_tree, trees):
            text = torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)
            piece = safetensors.torch.save(tensors | {"json": text})
            file.writelines([_PREFIX.pack(len(piece), zlib.crc32(piece)), piece])
        size = file.tell() - start
        header = {
            "__metadata__": {"format": str(FORMAT), "memtape": __version__},
            "pieces": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        }
        file.seek(0)
        file.write(_LENGTH.pack(_HEADER_BYTES) + json.dumps(header).encode().ljust(_HEADER_BYTES))


def format_of(path: Path) -> int:
    """It also checks that the file has the size that its header states."""
    with reading(path), safetensors.safe_open(path, "np") as file:
        require_format(header := file.metadata() or {}, path)
        return int(header["format"])


def read_pieces(path: Path) -> Iterator[Any]:
    with reading(path), path.open("rb") as file:
        end = file.seek(0, 2)
        file.seek(_LENGTH.size + _HEADER_BYTES)
        while file.tell() < end:
            length, checksum = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size))
            if zlib.crc32(piece := file.read(min(length, end - file.tell()))) != checksum:
                raise Damaged(f"{path} is damaged: its checksum is wrong")
            tensors = safetensors.torch.load(piece)
            yield decode_tree(tensors, json.loads(tensors["json"].numpy().tobytes()))

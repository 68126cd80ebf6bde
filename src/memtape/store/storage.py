"""Tensors with JSON beside them, as one checked and versioned file. Nothing is pickled."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from memtape import __version__
from memtape.errors import Error

#: The version of a run folder and of every file in it.
FORMAT = 3


class Damaged(Error):
    """A file is missing, cut off or altered."""


def require_format(header: Any, path: Path) -> None:
    found = header["format"]
    if int(found) > FORMAT:
        raise Error(
            f"{path} has format {found}, from memtape {header.get('memtape')}, but memtape "
            f"{__version__} reads only up to format {FORMAT}; upgrade memtape"
        )


def pack(tensors: Mapping[str, Tensor], data: Any) -> bytes:
    text = json.dumps(data)
    header = {"format": str(FORMAT), "memtape": __version__, "data": text}
    return safetensors.torch.save(dict(tensors), header | {"crc32": _checksum(tensors, header)})


def unpack(path: Path) -> tuple[dict[str, Tensor], Any, int]:
    """The tensors, the data, and the format in which they were written."""
    with reading(path):
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            require_format(header, path)
            # Copies, since the file is mapped and may be replaced.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if header["crc32"] != _checksum(tensors, header):
            raise Damaged(f"{path} is damaged: its checksum is wrong")
        return tensors, json.loads(header["data"]), int(header["format"])


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise Damaged(f"{path} does not exist") from None
    except KeyError:
        raise Damaged(f"{path} is damaged, or was not written by memtape") from None
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise Damaged(f"{path} is cut off or damaged ({error})") from None


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> str:
    total = zlib.crc32(header["data"].encode())
    for key in sorted(tensors):
        if header["format"] != "1":  # That covered only the bytes.
            form = header["format"], key, str(tensors[key].dtype), list(tensors[key].shape)
            total = zlib.crc32(json.dumps(form).encode(), total)
        if tensors[key].numel():
            total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)

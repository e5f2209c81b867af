"""Checksums of stored tensors. A safetensors file has none, and reads as well when it is zeroed."""

from hashlib import file_digest
from pathlib import Path

import torch
from jaxtyping import Shaped
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest


def checksum(tensor: Shaped[Tensor, "..."]) -> str:
    """The XXH3 hash of a tensor's bytes, in hexadecimal. Its shape and dtype play no part."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return xxh3_64_hexdigest(flat.view(torch.uint8).numpy().data if len(flat) else b"")


def file_checksum(file: Path) -> str:
    """The XXH3 hash of a file's bytes, in hexadecimal."""
    with file.open("rb") as handle:
        return file_digest(handle, xxh3_64).hexdigest()

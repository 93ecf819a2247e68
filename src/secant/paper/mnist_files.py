"""MNIST (LeCun, Cortes and Burges), from a directory of IDX files or from a verified download."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import pooch
import torch
from torch import Tensor

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
CHECKSUMS = {
    "train-images-idx3-ubyte": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
_TRAINING_IMAGES = 50_000  # as in the paper
_IDX_MAGIC = 0x801  # unsigned bytes in one dimension; each further dimension adds 1
_REMEDY = "Replace it with a complete copy, or leave out --data to download MNIST."


class DataError(Exception):
    """The data cannot be downloaded or read."""


class Split(NamedTuple):
    images: Tensor  # bytes, of shape (n, 1, 28, 28)
    labels: Tensor


def download_files() -> Path:
    """Return the cache directory, after downloading the files that are missing or corrupt."""
    directory = Path(pooch.os_cache("secant")) / "mnist"
    try:
        for name, checksum in CHECKSUMS.items():
            pooch.retrieve(f"{MIRROR}{name}.gz", checksum, f"{name}.gz", directory, progressbar=True)
    except (OSError, ValueError) as error:
        raise DataError(
            f"cannot download MNIST: {error}\nTry again, or put the four files {', '.join(CHECKSUMS)} "
            "(gzipped or not) in a directory and pass --data DIR."
        ) from error
    return directory


def load_splits(directory: Path) -> tuple[Split, Split]:
    """Return the training set, limited to `_TRAINING_IMAGES`, and the test set."""
    train, test = (_load_split(directory, prefix) for prefix in ("train", "t10k"))
    return Split(*(part[:_TRAINING_IMAGES] for part in train)), test


def _load_split(directory: Path, prefix: str) -> Split:
    image_file = _find_file(directory, f"{prefix}-images-idx3-ubyte")
    label_file = _find_file(directory, f"{prefix}-labels-idx1-ubyte")
    images, labels = _read_idx(image_file, (28, 28)), _read_idx(label_file, ())
    if len(images) != len(labels):
        raise DataError(
            f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} labels. "
            "Take both from one copy of MNIST."
        )
    if labels.max() > 9:
        raise DataError(f"{label_file} has labels above 9, so it is not from MNIST. {_REMEDY}")
    return Split(images[:, None], labels.long())


def _find_file(directory: Path, name: str) -> Path:
    spellings = name, name.replace("-idx", ".idx")  # some unpackers restore the second
    for subdirectory in ("", "raw", "MNIST/raw", name):  # torchvision's layout, and Kaggle's
        for file_name in (spelling + suffix for suffix in ("", ".gz") for spelling in spellings):
            if (path := directory / subdirectory / file_name).is_file():
                return path
    raise DataError(
        f"found no {name} or {name}.gz in {directory}, nor in its MNIST/raw. "
        "Pass the directory with MNIST's four files, or leave out --data to download them."
    )


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # browsers unpack files and keep their names
            content = gzip.decompress(content)
        header = struct.Struct(f">{2 + len(item_shape)}I")
        magic, count, *shape = header.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DataError(f"{path} is truncated or unreadable ({error}). {_REMEDY}") from error
    if magic != _IDX_MAGIC + len(item_shape) or tuple(shape) != item_shape or not count:
        raise DataError(f"{path} is not an IDX file of {'28×28 images' if item_shape else 'labels'}. {_REMEDY}")
    if len(content) != (expected := header.size + count * math.prod(item_shape)):
        raise DataError(f"{path} is truncated or corrupt: it has {len(content):,} bytes, not {expected:,}. {_REMEDY}")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header.size).view(count, *item_shape)

"""What every spatial format is read into, and the Parquet and image readers that the formats share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

if TYPE_CHECKING:
    from PIL.Image import Image

type SlideSource = AnnData | str | os.PathLike[str]

SPATIAL = "spatial"
MAX_IMAGE_SIZE = 1000


class TissueImage(NamedTuple):
    """An image of a slide."""

    pixels: np.ndarray  # (height, width, 3), uint8.
    transform: np.ndarray  # (3, 3): the affine map from pixel (column, row, 1) to the spots' (x, y, 1).


@dataclass(frozen=True)
class SpotTable:
    """The annotations of one source's spots. Its elements are read on demand.

    Attributes
    ----------
    counts
        What to open as an atlas. Its rows are those of `obs`.
    obsm
        A function that reads each element, by key.
    read_image
        Returns the image of the spots at some row indices, in the coordinates of `obsm["spatial"]`, if there is one.
    region_column
        The column of `obs` that the format says separates slides.
    """

    counts: SlideSource
    obs: pd.DataFrame
    obsm: Mapping[str, Callable[[], Any]]
    read_image: Callable[[np.ndarray], TissueImage | None] = lambda _: None
    region_column: str | None = None


def read_parquet_columns(path: Path, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Read those of `columns` that a Parquet file has, or all, with Python objects as values."""
    from arro3.io import read_parquet

    table = read_parquet(path).read_all()
    names = [name for name in table.column_names if columns is None or name in columns]
    return pd.DataFrame({name: table[name].to_pylist() for name in names})


def shrink_image(image: Image, transform: np.ndarray) -> TissueImage:
    """Downsample an image, whose pixels `transform` maps to positions, to at most `MAX_IMAGE_SIZE` pixels a side."""
    (width, height), small = image.size, image.convert("RGB")
    small.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    return TissueImage(np.asarray(small), transform @ np.diag([width / small.width, height / small.height, 1]))


def convert_pixels(pixels: np.ndarray) -> Image:
    """Convert (height, width) or (height, width, channels) of bytes or other intensities to an image."""
    from PIL.Image import fromarray

    pixels = np.atleast_3d(pixels)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:
        pixels = (np.nan_to_num(pixels / max(np.nanquantile(pixels, 0.999), 1e-12)).clip(0, 1) * 255).astype(np.uint8)
    return fromarray(np.ascontiguousarray(pixels))

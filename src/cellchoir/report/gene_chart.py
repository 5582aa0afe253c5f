"""The data of the report's gene search, packed to keep the page small. `templates/explorer.js` decodes it."""

import base64
import string
import zlib
from typing import Any

import numpy as np
import pandas as pd

from cellchoir.factor_model.model import FactorModel
from cellchoir.report.charts import Chart
from cellchoir.stats.multiple_testing import MAX_FDR

# The gene data of a page is limited to this many characters, by plotting a subset of the samples.
_GENE_DATA_BUDGET = 3_000_000
_MIN_PLOTTED_SAMPLES = 24
_MAX_TEST_COUNT = 60_000
_DIGITS = np.frombuffer((string.digits + string.ascii_letters + "-_").encode(), np.uint8)


def build_gene_chart(model: FactorModel, caption: str) -> Chart:
    """Make every expressed gene and fitted feature searchable, with its loadings, tests and fitted values.

    Loadings are rounded to hundredths, and values to 6 bits over the feature's own range. `minSlope` is 0 unless
    there are too many significant tests, in which case those of a smaller absolute slope are left out.
    """
    background = model.preparation.get("background", pd.DataFrame(index=model.loadings.index[:0]))
    genes = model.loadings.index.unique("feature").append(background.index.unique(1)).unique()
    pairs = zip(model.symbols(genes).tolist(), genes.tolist(), strict=True)
    names = [[symbol] if symbol == gene else [symbol, gene] for symbol, gene in pairs]
    tests, min_slope = _select_significant_tests(model)
    states = dict(list(background.groupby(level=0, observed=True)))

    blocks = []
    for view, table in model.views.items():
        loadings = model.loadings.loc[view].to_numpy()
        block = {
            "name": view,
            "sampleCount": len(table),
            "genes": _encode_base64(genes.get_indexer(table.columns), "<u4"),
        }
        block["loadings"] = _encode_hundredths(loadings)
        block |= _encode_tests(tests[tests["view"] == view], genes, model.scores.columns)
        blocks.append(block | _encode_states(states.get(view, background[:0]), genes))

    fixed_size = sum(len(text) for block in blocks for text in block.values() if isinstance(text, str))
    fixed_size += len(str(names)) + 5 * len(model.loadings)
    sample_limit = max((_GENE_DATA_BUDGET - fixed_size) // len(model.loadings), _MIN_PLOTTED_SAMPLES)
    for block, table in zip(blocks, model.views.values(), strict=True):
        rows = np.linspace(0, len(table) - 1, min(len(table), sample_limit)).round().astype(int)
        block |= _encode_values(table.to_numpy()[rows].T)
        block["samples"] = model.scores.index.get_indexer(table.index[rows]).tolist()
    return Chart("genes", caption, {"names": names, "views": blocks, "minSlope": min_slope, "maxFdr": MAX_FDR})


def _select_significant_tests(model: FactorModel) -> tuple[pd.DataFrame, float | None]:
    """Return the significant gene tests and the smallest slope that they may have, or None if no gene was tested."""
    if (tests := model.analyses.get("gene_tests")) is None:
        return pd.DataFrame(columns=["view", "feature", "factor", "loading"]), None
    tests = tests[tests["p_adjusted"] < MAX_FDR]
    slopes = tests["loading"].abs().to_numpy()
    min_slope = float(np.ceil(100 * np.sort(slopes)[-_MAX_TEST_COUNT]) / 100) if len(tests) > _MAX_TEST_COUNT else 0.0
    return tests[slopes >= min_slope], min_slope


def _encode_tests(tests: pd.DataFrame, genes: pd.Index, factors: pd.Index) -> dict[str, Any]:
    """Encode each test's flat index in genes x factors, and its slope."""
    indices = genes.get_indexer(tests["feature"]) * len(factors) + factors.get_indexer(tests["factor"])
    return {"tests": _encode_base64(indices, "<u4"), "slopes": _encode_hundredths(tests["loading"].to_numpy())}


def _encode_states(background: pd.DataFrame, genes: pd.Index) -> dict[str, Any]:
    """Encode bit masks over `genes`, from a view's table of genes x studies: 0 is expressed and 1 is background."""
    indices, masks = genes.get_indexer(background.index.get_level_values(1)), {}
    for name, value in (("expressed", 0), ("background", 1)):
        mask = np.zeros(len(genes), dtype=bool)
        mask[indices] = (background.to_numpy() == value).any(axis=1)
        masks[name] = _encode_base64(np.packbits(mask, bitorder="little"), "u1")
    return masks


def _encode_hundredths(values: np.ndarray) -> str:
    return _encode_base64(np.rint(100 * values), "<i4")


def _encode_values(values: np.ndarray) -> dict[str, Any]:
    """Quantize `values` (features, samples) to one digit each. The last digit is a missing value."""
    low, high = np.fmin.reduce(values, axis=1, initial=np.inf), np.fmax.reduce(values, axis=1, initial=-np.inf)
    low, span = np.nan_to_num(low, posinf=0), np.maximum(high - low, 1e-6)
    levels = np.nan_to_num(np.rint((values - low[:, None]) / span[:, None] * (len(_DIGITS) - 2)), nan=-1)
    return {"values": _DIGITS[levels.astype(int)].tobytes().decode(), "ranges": _encode_base64(np.c_[low, span], "<f2")}


def _encode_base64(values: np.ndarray, dtype: str) -> str:
    """Deflate an array by byte plane, in which its high bytes form long runs, and return it in base64."""
    values = values.clip(-6e4, 6e4) if dtype == "<f2" else values
    planes = values.astype(dtype).reshape(-1, 1).view(np.uint8).T
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(compressor.compress(planes.tobytes()) + compressor.flush()).decode()

"""The views that a fit starts from, taken from a MuData or a mapping of tables and checked once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.results.format1 import add_exclusion_codes
from cellchoir.views.kinds import EXPRESSION

type Views = MuData | Mapping[str, pd.DataFrame]

_SHARED_TABLES = ("markers", "contamination", "cell_counts", "genes")
_VIEW_TABLE_INDEX = {"tmm_reference": "gene", "dispersions": "gene", "background": "gene", "normalisation": "study"}


@dataclass(frozen=True)
class ViewSet:
    """Each view's values on the samples that have it, its kind, the samples' columns, and how all were prepared."""

    values: dict[str, pd.DataFrame]
    kinds: dict[str, str]
    samples: pd.DataFrame
    dropped: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=dict)
    preparation: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def from_views(cls, views: Views) -> Self:
        """Check the views and copy them."""
        if isinstance(views, MuData):
            return cls.from_modalities(cast(Mapping[str, AnnData], views.mod), views.obs, views.uns)
        if not isinstance(views, Mapping):
            found = type(views).__name__
            raise InputError(f"The views are a {found}. Give what build_views returns, or {{name: DataFrame}}.")
        values = {str(name): _validate_view(str(name), table) for name, table in views.items()}
        sample_names = dict.fromkeys(
            sample for table in views.values() for sample in table.index.astype("str").tolist()
        )
        samples, dropped = _select_observed(pd.DataFrame(index=list(sample_names)), values)
        return cls(values, dict.fromkeys(values, EXPRESSION), samples, dropped)

    @classmethod
    def from_modalities(cls, modalities: Mapping[str, AnnData], samples: pd.DataFrame, uns: Mapping[str, Any]) -> Self:
        """Check and copy the parts of a MuData."""
        values = {name: _validate_view(name, view.to_df()) for name, view in modalities.items()}
        samples, dropped = _select_observed(samples, values)
        preparation = {key: uns[key].copy() for key in _SHARED_TABLES if key in uns}
        if built := {name: view for name, view in modalities.items() if "tmm_reference" in view.uns}:
            preparation["profiles"] = pd.concat({name: v.obs for name, v in built.items()}, names=["view", "sample"])
            for key, level in _VIEW_TABLE_INDEX.items():
                if tables := {name: view.uns[key] for name, view in built.items() if key in view.uns}:
                    preparation[key] = pd.concat(tables, names=["view", level])
        return cls(
            values,
            {name: view.uns.get("kind", EXPRESSION) for name, view in modalities.items()},
            samples,
            concat_exclusions(add_exclusion_codes(uns.get("dropped", concat_exclusions())), dropped),
            dict(uns.get("settings", {})),
            preparation,
        )


def _validate_view(name: str, table: pd.DataFrame) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"View {name!r} is a {type(table).__name__}. Give a DataFrame of samples x features.")
    try:
        values = table.to_numpy(dtype=float, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"View {name!r} has values that are not numbers ({error}). Remove those columns.") from error
    samples, features = table.index.astype("str").rename("sample"), table.columns.astype("str").rename("feature")
    for axis, labels in (("samples", samples), ("features", features)):
        if len(duplicates := labels[labels.duplicated()]):
            raise InputError(f"View {name!r} repeats {axis}: {format_name_list(duplicates)}. Name each once.")
    is_finite = np.isfinite(values)
    if not is_finite.all() and np.isinf(values).any():
        raise InputError(f"View {name!r} has infinite values. Replace them with NaN, which means missing.")
    has_values = is_finite.any(axis=1)
    if not has_values.any():
        raise InputError(f"View {name!r} has no values. Leave it out.")
    return pd.DataFrame(values if has_values.all() else values[has_values], samples[has_values], features, copy=False)


def _select_observed(samples: pd.DataFrame, values: dict[str, pd.DataFrame]) -> tuple[pd.DataFrame, pd.DataFrame]:
    if not values:
        raise InputError("There are no views. Give at least one table of samples x features.")
    samples = samples.set_axis(samples.index.astype("str").rename("sample"))
    has_view = np.zeros(len(samples), dtype=bool)
    for name, table in values.items():
        rows = samples.index.get_indexer(table.index)
        if (rows < 0).any():
            raise InputError(f"View {name!r} has samples that the MuData's obs lacks. Call its update() first.")
        has_view[rows] = True
    dropped = tabulate_exclusions("sample", samples.index[~has_view], "has no value in any view", "no_profiles")
    return samples[has_view].copy(), dropped

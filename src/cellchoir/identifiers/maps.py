"""The user's translations of gene identifiers and cell-type labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.text import normalize_label


class LabelPair(NamedTuple):
    """One row of a label map. `study` is None if the row applies to every study."""

    source: str
    target: str
    study: str | None = None


@dataclass(frozen=True)
class NameMaps:
    """The parsed `gene_map` and `label_map` options. A field is None if its option was not given."""

    gene_pairs: tuple[tuple[str, str], ...] | None = None
    label_pairs: tuple[LabelPair, ...] | None = None
    label_map_name: str = "the label map"

    @classmethod
    def from_labels(cls, mapping: Mapping[str, str]) -> Self:
        """Wrap a label mapping that code has built."""
        return cls(label_pairs=tuple(LabelPair(*pair) for pair in mapping.items()))

    @property
    def has_gene_map(self) -> bool:
        """Whether `gene_map` was given."""
        return self.gene_pairs is not None

    @property
    def has_label_map(self) -> bool:
        """Whether `label_map` was given."""
        return self.label_pairs is not None

    def to_settings(self) -> dict[str, bool]:
        """Return the entries of a result's `settings`."""
        return {"gene_map": self.has_gene_map, "label_map": self.has_label_map}

    def get_label_map(self, study: str | None = None) -> dict[str, str]:
        """Return the label translations that apply to `study`, or all of them."""
        pairs = self.label_pairs or ()
        studies = dict.fromkeys(pair.study for pair in pairs if pair.study is not None)
        if study is not None and studies:
            matches = [name for name in studies if normalize_label(name) == normalize_label(study)]
            if not matches:
                raise InputError(
                    f"The label map has no row for study {study!r}. Its studies are {format_name_list(studies)}."
                )
            pairs = tuple(pair for pair in pairs if pair.study == (study if study in studies else matches[0]))
        return build_mapping((pair[:2] for pair in pairs), self.label_map_name)


NO_MAPS = NameMaps()


def build_mapping(pairs: Iterable[tuple[str, str]], name: str) -> dict[str, str]:
    """Build a dict from the `pairs` of the table `name`, rejecting a key with two values."""
    mapping: dict[str, str] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) != value:
            raise InputError(f"{name}: maps {key!r} to both {mapping[key]!r} and {value!r}. Keep one of these rows.")
    return mapping

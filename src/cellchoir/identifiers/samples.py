"""Sample names: matching between two inputs, and uniqueness across studies."""

from collections import Counter
from collections.abc import Iterable, Mapping

from cellchoir.identifiers.columns import require_unique_labels
from cellchoir.identifiers.labels import match_labels


def match_samples(reference: Iterable[str], query: Iterable[str]) -> dict[str, str]:
    """Map `query` sample names to `reference` names: exactly, ignoring case and spacing, or as R spells them."""
    return match_labels(reference, query)


def make_sample_names_unique(samples_by_source: Mapping[str, Iterable[str]]) -> dict[str, dict[str, str]]:
    """Map each source's sample names to unique ones: a name that several sources use becomes `source:name`.

    Examples
    --------
    >>> make_sample_names_unique({"A": ["S1", "S2"], "B": ["S1"]})
    {'A': {'S1': 'A:S1', 'S2': 'S2'}, 'B': {'S1': 'B:S1'}}
    """
    samples = {source: dict.fromkeys(names) for source, names in samples_by_source.items()}
    source_counts = Counter(name for names in samples.values() for name in names)
    renamed = {
        source: {name: f"{source}:{name}" if source_counts[name] > 1 else name for name in names}
        for source, names in samples.items()
    }
    require_unique_labels((name for names in renamed.values() for name in names.values()), "sample", ", ".join(samples))
    return renamed

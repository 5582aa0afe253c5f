"""Matching of cell-type labels between two inputs."""

from collections.abc import Iterable

from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.identifiers.r_names import match_r_names
from cellchoir.identifiers.text import build_unambiguous_lookup, format_label, normalize_label


def match_labels(reference: Iterable[str], query: Iterable[str], *, maps: NameMaps = NO_MAPS) -> dict[str, str]:
    """Map `query` labels to `reference` labels: exactly, then by the label map, then ignoring case and spacing.

    The label map goes from query to reference, and may merge labels. A one-to-one pair also applies in reverse if
    both of its labels are still unmatched. Last, labels are matched to their spelling by R's `make.names`.
    Unmatched and ambiguous labels are omitted.

    Examples
    --------
    >>> match_labels(["B", "T cell"], ["t cell ", "CD19+", "NK"], maps=NameMaps.from_labels({"CD19+": "B"}))
    {'t cell ': 'T cell', 'CD19+': 'B'}
    """
    exact, query = {format_label(label): label for label in reference}, list(query)
    mapping = maps.get_label_map()
    normalized = build_unambiguous_lookup((normalize_label(label), label) for label in exact.values())
    normalized_mapping = build_unambiguous_lookup((normalize_label(old), new) for old, new in mapping.items())
    reverse_mapping = build_unambiguous_lookup((normalize_label(new), old) for old, new in mapping.items())
    normalized_query = build_unambiguous_lookup((normalize_label(label), label) for label in query)
    matches = {}
    for label in query:
        text, key = format_label(label), normalize_label(label)
        target = mapping.get(text, normalized_mapping.get(key))
        candidates = [exact.get(text)]
        if target is not None:
            candidates += [exact.get(target), normalized.get(normalize_label(target))]
        elif key in normalized_query:
            candidates.append(normalized.get(key))
        if (match := next((candidate for candidate in candidates if candidate is not None), None)) is not None:
            matches[label] = match
    matched = set(matches.values())
    unmatched = {key: label for key, label in normalized.items() if label not in matched}
    for key, label in normalized_query.items():
        if label not in matches and key in reverse_mapping and normalize_label(reverse_mapping[key]) in unmatched:
            matches[label] = unmatched[normalize_label(reverse_mapping[key])]
    if unmatched_query := {format_label(label): label for label in query if label not in matches}:
        matched = set(matches.values())
        candidates_by_text = {text: label for text, label in exact.items() if label not in matched}
        for text, original in match_r_names(candidates_by_text, unmatched_query).items():
            matches[unmatched_query[text]] = candidates_by_text[original]
    return {label: matches[label] for label in query if label in matches}


def translate_labels(
    labels: Iterable[str], known: Iterable[str], *, maps: NameMaps = NO_MAPS, study: str | None = None
) -> dict[str, str]:
    """Map every label to a cell type: by the label map's rows for `study`, then to a `known` spelling of it."""
    targets, mapping = {label: label for label in labels}, maps.get_label_map(study)
    targets |= {label: mapping[key] for label, key in match_labels(mapping, targets).items()}
    spellings = match_labels(known, dict.fromkeys(targets.values()))
    return {label: spellings.get(target, target) for label, target in targets.items()}

"""The features of a count matrix that are not genes: antibodies, hashtags, guides, peaks and control probes."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd

from cellchoir.identifiers.columns import normalize_column_name

_GENE_TYPE = re.compile(r"geneexpression|gex")
_BIOTYPE = re.compile(r"rna|coding|pseudo")
_OTHER_TYPE = re.compile(
    r"(antibody|antigen|multiplexing|crispr(guide)?|guide)(capture)?|antibodies|ab|abseq|adts?|cite(seq)?"
    r"|(surface)?proteins?(expression)?|prot|htos?|hashtags?|cmos?|s?grnas?|gdo|peaks?|atac|chromatinaccessibility"
    r"|(negative|genomic)control(probe|codeword)?|(unassigned|deprecated|blank)codeword"
)
_FEATURE_NAMES = {
    "a genomic peak": r"(chr)?([0-9]{1,2}|[XYM]|MT)[:_-][0-9]{3,}[_-][0-9]{3,}|[\w.]+:[0-9]+-[0-9]+",
    "an antibody": r"(ADT|AB|CITE|prot|anti)[_:-].+|.+[_.:-](ADT|PROT|protein)|.*Total.?Seq.*|.*\|pAbO|.*isotype.*"
    r"|.*IgG[0-9][ab]?[_.-]?(control|ctrl).*",
    "a hashtag": r"(HTO|Hashtag)[_.-]?[0-9A-Z]{1,4}([_.-].*)?|CMO3[0-9]{2}",
    "a control probe": r"(NegControl(Probe|Codeword)|UnassignedCodeword|DeprecatedCodeword|BLANK)[_-].+|NegPrb[0-9]+",
}
_TYPE_COLUMN = re.compile(r"type|modal|assay|kind|class|feature")
_MAX_TYPES = 50
_MAX_PROTEIN_SHARE = 0.3


def classify_other_features(var: pd.DataFrame) -> pd.Series:
    """Say what each feature is if it is not a gene, and give NaN for genes.

    A column of any name may hold the feature types. Features that no column classifies are judged by their names. A
    matrix that would have no gene left is kept whole.

    Examples
    --------
    >>> var = pd.DataFrame({"kind": ["GEX", "ADT", None]}, ["CD4", "CD4", "chr1:100-900"])
    >>> classify_other_features(var).tolist()
    [nan, "'ADT'", 'a genomic peak']
    """
    kinds = np.full(len(var), None, dtype=object)
    is_declared_gene = np.zeros(len(var), dtype=bool)
    for name, column in var.items():
        if column.dtype.kind == "b" and _OTHER_TYPE.fullmatch(normalize_column_name(name).removeprefix("is")):
            kinds[column.fillna(False).to_numpy(dtype=bool)] = repr(name)
        elif column.dtype.kind == "O" and len(levels := column.dropna().unique()) <= _MAX_TYPES:
            words = {level: normalize_column_name(level) for level in levels}
            genes = [level for level, word in words.items() if _GENE_TYPE.fullmatch(word)]
            is_declared_gene |= column.isin(genes).to_numpy()
            genes = genes or _find_rna_levels(words)  # An assay named "RNA" may also hold antibodies or hashtags.
            is_type_column = bool(genes) and _TYPE_COLUMN.search(normalize_column_name(name)) is not None
            for level, word in words.items():
                is_level = column.isin([level]).to_numpy()
                # As the class of most features, "protein" is a gene biotype.
                is_biotype = word.startswith("prot") and not genes and is_level.mean() > _MAX_PROTEIN_SHARE
                is_listed = is_type_column and level not in genes and word not in ("", "nan", "na")
                if is_listed or (_OTHER_TYPE.fullmatch(word) and not is_biotype):
                    kinds[is_level] = repr(level)
    if (is_unclassified := pd.isna(kinds) & ~is_declared_gene).any():
        kinds[is_unclassified] = _classify_names(tuple(var.index[is_unclassified].astype("str").tolist()))
    return pd.Series(kinds if pd.isna(kinds).any() else None, var.index, dtype="str")


@lru_cache(maxsize=1)  # The files of one run usually list the same features.
def _classify_names(names: tuple[str, ...]) -> tuple[str | None, ...]:
    pattern = re.compile("|".join(_FEATURE_NAMES.values()), re.IGNORECASE)
    return tuple(
        next(kind for kind, text in _FEATURE_NAMES.items() if re.fullmatch(text, name, re.IGNORECASE))
        if pattern.fullmatch(name)
        else None
        for name in names
    )


def _find_rna_levels(words: dict[str, str]) -> list[str]:
    """Return the levels named "RNA", unless the other levels show that the column holds gene biotypes."""
    others = [word for word in words.values() if word != "rna" and not _OTHER_TYPE.fullmatch(word)]
    return [] if any(map(_BIOTYPE.search, others)) else [level for level, word in words.items() if word == "rna"]

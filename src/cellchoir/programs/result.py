"""A factor model with the analyses of `find_programs`."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cellchoir.factor_model.model import FactorModel
from cellchoir.io.tables.gene_sets import write_gmt
from cellchoir.programs.findings import summarize_model


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ProgramModel(FactorModel):
    """A `FactorModel`, whose attributes it has, with the summary and the files of its analyses."""

    def findings(self) -> list[str]:
        """Summarize the result."""
        return summarize_model(self)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        return super().tables() | self.analyses

    def write_files(self, folder: Path) -> None:
        """Write the model, its tables and the signatures as a GMT file."""
        super().write_files(folder)
        if (signatures := self.analyses.get("signatures")) is not None:
            high_in = signatures.groupby("source")["high_in"].first()
            write_gmt(signatures, folder / "signatures.gmt", ("high in " + high_in).to_dict())

"""How a flag is declared, and the groups of flags that several commands share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cellchoir.errors import InputError
from cellchoir.options import DESCRIPTIONS

REQUIRED = Parameter.empty


@dataclass(frozen=True)
class Flag:
    """A flag with the name and default of an API keyword.

    Attributes
    ----------
    type
        The type of the value. A list makes the flag repeatable.
    help
        By default, the shared description of the keyword.
    name
        The flag's spelling, if it is not the keyword's.
    parse
        Converts a given value to what the API takes.
    """

    type: Any
    metavar: str | None = None
    help: str | None = None
    _: KW_ONLY
    default: Any = None
    name: str | None = None
    parse: Callable[[Any], Any] | None = None
    bounds: tuple[int | None, int | None] = (None, None)
    section: str = "Options"

    def build_parameter(self, keyword: str) -> Parameter:
        """Build the parameter from which Typer creates the flag."""
        name = self.name or f"--{keyword.replace('_', '-')}"
        if self.default is True:
            name += f"/--no-{name[2:]}"
        text = (self.help or DESCRIPTIONS[keyword]) + " Repeatable." * (getattr(self.type, "__origin__", None) is list)
        low, high = self.bounds
        option = Option(name, metavar=self.metavar, help=text, rich_help_panel=self.section, min=low, max=high)
        return Parameter(keyword, Parameter.KEYWORD_ONLY, default=self.default, annotation=Annotated[self.type, option])


def group_flags(section: str, /, **flags: Flag) -> dict[str, Flag]:
    """Put `flags`, keyed by API keyword, in one `section` of the help."""
    return {keyword: replace(flag, section=section) for keyword, flag in flags.items()}


def parse_view_tables(values: list[str]) -> dict[str, Path]:
    """Parse the values of `--view NAME=TABLE`."""
    tables = {name: Path(path) for name, _, path in (value.partition("=") for value in values) if name and path}
    if len(tables) < len(values):
        raise InputError(f"--view is {' '.join(values)!r}. Give each view once, as NAME=TABLE.")
    return tables


CONTENT = Flag(
    str,
    "equal|reference|TABLE",
    "RNA per cell by type. 'reference' is its mean counts per cell, even if they are reads.",
    parse=lambda value: value if value in ("equal", "reference") else Path(value),
)
SAMPLE = group_flags("Input", sample=Flag(str, "COL", default=REQUIRED))
CELL_TYPE = group_flags("Input", cell_type=Flag(str, "COL", default=REQUIRED))
ATLAS = group_flags("Input", layer=Flag(str, "NAME"), labels=Flag(Path, "TABLE"))
SCHEDULER = group_flags("Input", scheduler=Flag(str, "ADDRESS"))
GENE_MAP = group_flags("Input", gene_map=Flag(Path, "TABLE"))
NAME_MAP = GENE_MAP | group_flags("Input", label_map=Flag(Path, "TABLE"))
TRANSCRIPTS = group_flags("Input", transcripts=Flag(Path, "TABLE"))
BULK = TRANSCRIPTS | group_flags("Input", gene_lengths=Flag(Path, "TABLE"))
METADATA = group_flags("Study design", metadata=Flag(Path, "TABLE"))
DESIGN = METADATA | group_flags(
    "Study design",
    covariate=Flag(list[str], "COL"),
    donor=Flag(str, "COL"),
    formula=Flag(str, "FORMULA"),
    reference_level=Flag(list[str], "COL=LEVEL"),
    ordinal=Flag(list[str], "COL=LOW,MID,HIGH"),
    categorical=Flag(list[str], "COL"),
    survival=Flag(str, "TIME,EVENT"),
)
ADJUST = group_flags("Study design", adjust=Flag(list[str], "COL"))
DONOR = group_flags("Input", donor=Flag(str, "COL", "Column that names the donor."))
SIGNATURE = group_flags("Signatures", min_loading=Flag(float, "X", default=0.1), min_genes=Flag(int, "N", default=3))
OUTPUT = group_flags(
    "Output",
    out=Flag(Path, "DIRECTORY", "New directory for the results.", default=REQUIRED),
    seed=Flag(int, "N", default=0, bounds=(0, 2**32 - 1)),
    quiet=Flag(bool, help="Print only errors and warnings.", default=False),
    force=Flag(bool, help="Replace an earlier result in that directory.", default=False),
)

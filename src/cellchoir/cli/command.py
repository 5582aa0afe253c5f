"""Build a Typer command from a function and its groups of flags."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from cellchoir.cli.flags import OUTPUT, Flag
from cellchoir.cli.runner import handle_input_errors, run_command

# Typer appends the bounds of a number, such as "0<=x<=4294967295". An error names them when they matter.
_RANGE_NOTE = re.compile(r"; \S*x[<>]=\d+|\s+\[\S*x[<>]=\d+]")

type Command = Callable[..., None]


def define_command(*groups: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Give a command's body the flags of `groups`, which it receives as keywords. Unset flags are not passed.

    The body declares its own positional arguments. If its first parameter is `run`, the command also has the output
    flags, and every path among its values is recorded as an input.
    """

    def decorate(body: Command) -> Command:
        parameters = inspect.signature(body).parameters
        has_output = "run" in parameters
        flags = {keyword: flag for group in groups for keyword, flag in group.items()}
        flags |= {keyword: flag for keyword, flag in OUTPUT.items() if has_output and keyword not in flags}

        def invoke_body(**values: Any) -> None:
            with handle_input_errors():
                options = {keyword: value for keyword, value in values.items() if value is not None}
                options |= {
                    key: flag.parse(options[key]) for key, flag in flags.items() if flag.parse and key in options
                }
                if not has_output:
                    return body(**options)
            output = {keyword: options.pop(keyword) for keyword in ("out", "force", "quiet")}
            inputs = list(_find_paths(options[keyword] for keyword in signature.parameters if keyword in options))
            with run_command(**output, inputs=inputs) as run:
                return body(run, **options)

        arguments = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "run"]
        signature = inspect.Signature([*arguments, *(flag.build_parameter(key) for key, flag in flags.items())])
        invoke_body.__signature__ = signature  # type: ignore[attr-defined]
        invoke_body.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        invoke_body.__doc__ = body.__doc__
        return invoke_body

    return decorate


def _find_paths(values: Iterable[Any]) -> Iterator[Path]:
    for value in values:
        if isinstance(value, Path):
            yield value
        elif isinstance(value, list | dict):
            yield from _find_paths(value.values() if isinstance(value, dict) else value)


class SectionedCommand(TyperCommand):
    """A command whose plain-text help lists flags by section. Rich's tables truncate flag names at 80 columns."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Write the arguments in capitals, like the values of flags."""
        return [piece.replace("{", "").replace("}", "").upper() for piece in super().collect_usage_pieces(ctx)]

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        """Write the description, and the example with line continuations so that it can be pasted into a shell."""
        description, _, example = inspect.cleandoc(self.help or "").partition("Example: ")
        formatter.write_paragraph()
        formatter.write_text(description.strip())
        # Wrapping does not break at a no-break space, which keeps each flag with its value.
        words = re.sub(r"(--\S+) (?!--)", "\\1\N{NO-BREAK SPACE}", example.strip("`\n"))
        lines = textwrap.wrap(words, formatter.width - 8, break_on_hyphens=False, break_long_words=False)
        with formatter.section("Example"):
            formatter.write("  " + " \\\n      ".join(lines).replace("\N{NO-BREAK SPACE}", " ") + "\n")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write one definition list per section."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                sections.setdefault("Arguments", []).append(
                    (str(parameter.name).upper(), getattr(parameter, "help", ""))
                )
            elif record := parameter.get_help_record(ctx):
                section = getattr(parameter, "rich_help_panel", None) or "Help"
                sections.setdefault(section, []).append((record[0], _RANGE_NOTE.sub("", record[1])))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)

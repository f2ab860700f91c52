"""The `jaxdip convert` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def convert(
    proc_card: Annotated[Path, typer.Argument(help="MadGraph's proc card, with or without a launch block.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The TOML card.")] = Path("card.toml"),
    run_card: Annotated[Path | None, typer.Option(help="MadGraph's leading-order run card.")] = None,
    param_card: Annotated[Path | None, typer.Option(help="An SLHA parameter card.")] = None,
    customize_card: Annotated[
        Path | None, typer.Option(help="A file of `set` lines, such as CMS's customizecards.dat.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Override a value by MadGraph's name: ickkw=0."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing output.")] = False,
) -> None:
    """Convert MadGraph's cards into a run card, and print each setting that is replaced."""
    from jaxdip.atomic_output import check_output_path, write_atomically
    from jaxdip.config.card import read_card
    from jaxdip.config.madgraph.conversion import convert_cards

    check_output_path(output, force)
    conversion = convert_cards(proc_card, run_card, param_card, customize_card, settings or ())
    read_card(conversion.table)
    with write_atomically(output, force) as temporary_path:
        temporary_path.write_text(conversion.to_toml(), "utf-8")
    for note in conversion.notes:
        print(f"note: {note}")
    print(f"Wrote {output}. To generate MadGraph's number of events, run:")
    seed = f" --seed {conversion.seed}" if conversion.seed > 0 else ""
    print(f"jaxdip generate {shlex.quote(str(output))} -n {conversion.event_count}{seed}")

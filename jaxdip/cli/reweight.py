"""The `jaxdip reweight` command."""

from pathlib import Path
from typing import Annotated

import typer

from jaxdip.cli.startup import configure_jax
from jaxdip.errors import Terminated
from jaxdip.signals import handle_sigterm


def reweight(
    file: Annotated[Path, typer.Argument(help="A leading-order event file, from jaxdip or another program.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The file with the added weights.")],
    source: Annotated[
        str | None, typer.Argument(help="The sample's process or run card. A file from jaxdip needs none.")
    ] = None,
    points: Annotated[
        list[str] | None,
        typer.Option(
            "--point", metavar="NAME=VALUE,...", help="Add the weight at a model point: ctGRe=1,cG=0.5."
        ),
    ] = None,
    polynomial: Annotated[
        str | None,
        typer.Option(metavar="NAME,...", help="Add the terms of the polynomial in these parameters."),
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Expand weights that are not quadratic to second order.")
    ] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option("-s", "--set", metavar="KEY=VALUE", help="Override a card value: model.name=sm."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing output.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")] = False,
) -> None:
    """Add weights at other model parameters, or their polynomial, to an event file."""
    configure_jax()
    from jaxdip.api.reweight_file import reweight_file
    from jaxdip.cli.output import print_summary
    from jaxdip.config.card import parse_overrides

    def raise_terminated(*_: object) -> None:
        raise Terminated(f"Terminated while writing {output}.")

    requests = {
        "variations.models": [parse_overrides(map(str.strip, point.split(","))) for point in points or ()],
        "variations.polynomial": polynomial,
        "variations.truncate": truncate,
    }
    overrides = parse_overrides(settings or ()) | {key: value for key, value in requests.items() if value}
    with handle_sigterm(raise_terminated):  # unwinding removes the temporary file
        summary = reweight_file(file, output, source, settings=overrides, force=force)
    print_summary(summary, json)

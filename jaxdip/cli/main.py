"""The `jaxdip` command. Each subcommand parses its arguments, calls the library and prints the result."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxdip.cli import output as printing
from jaxdip.cli.convert import convert
from jaxdip.cli.reweight import reweight
from jaxdip.cli.startup import configure_distributed_task, configure_garbage_collector, configure_jax
from jaxdip.errors import JaxdipError, Terminated
from jaxdip.signals import SIGTERM_EXIT_CODE, exit_on_sigterm, handle_sigterm
from jaxdip.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Source = Annotated[
    str,
    typer.Argument(help='A process such as "p p > t t~ j", a TOML run card, or a directory from `prepare`.'),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("-s", "--set", metavar="KEY=VALUE", help="Override a card value: cuts.jet_pt=30."),
]
Seed = Annotated[int | None, typer.Option(min=0, help="By default, a random seed is drawn and recorded.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Use at most this many cores.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")]


def _build_options(settings: list[str] | None, seed: int | None, threads: int | None) -> Any:
    """Configure JAX, and return the keywords that the library's entry points share."""
    configure_jax(threads)
    from jaxdip.config.card import parse_overrides

    return {"settings": parse_overrides(settings or ()), "seed": seed, "threads": threads, "progress": True}


def _print_version(is_requested: bool | None) -> None:
    if is_requested:
        print(f"jaxdip {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool | None, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A differentiable LHC event generator."""


@app.command()
def generate(
    source: Source,
    events: Annotated[
        float, typer.Option("-n", "--events", metavar="N", help="The number of events, such as 5000 or 1e6.")
    ] = 10_000,
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", help="The event file: .lhe, .lhe.gz, .h5, .hepmc, .hepmc.gz or .parquet."
        ),
    ] = Path("events.lhe.gz"),
    weighted: Annotated[
        bool, typer.Option("--weighted", help="Skip unweighting, and write weighted events.")
    ] = False,
    settings: Settings = None,
    seed: Seed = None,
    threads: Threads = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Divide the events among the tasks of srun or mpirun.")
    ] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write unweighted events to a file."""
    if distributed:
        configure_distributed_task()
    options = _build_options(settings, seed, threads)
    from jaxdip.api.generate import generate_file

    printing.print_summary(
        generate_file(source, events, output, weighted=weighted, force=force, **options), json
    )


@app.command()
def prepare(
    source: Source,
    output: Annotated[Path, typer.Option("-o", "--output", help="The output directory.")],
    events: Annotated[
        float, typer.Option("-n", "--events", metavar="N", help="The expected total number of events.")
    ] = 1_000_000,
    training_data: Annotated[
        Path | None, typer.Option(help="Also write training data, as .npz or .h5.")
    ] = None,
    training_points: Annotated[
        float | None, typer.Option(metavar="N", help="The number of points in the training data.")
    ] = None,
    settings: Settings = None,
    seed: Seed = None,
    threads: Threads = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train a generator once, and store it in a portable directory."""
    options = _build_options(settings, seed, threads)
    from jaxdip.api.prepare import prepare

    generator = prepare(
        source,
        events,
        output=output,
        training_data=training_data,
        training_points=training_points,
        force=force,
        **options,
    )
    printing.print_summary(generator.summary() | {"output": str(output)}, json)


@app.command()
def integrate(
    source: Source,
    precision: Annotated[float, typer.Option(help="The target relative error.")] = 0.002,
    settings: Settings = None,
    seed: Seed = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Compute a cross section, or a decay's width."""
    options = _build_options(settings, seed, threads)
    from jaxdip.api.prepare import cross_section

    printing.print_summary(cross_section(source, precision, **options).summary, json)


@app.command()
def inspect(source: Source, settings: Settings = None, json: Json = False) -> None:
    """Show a source's model, orders, subprocesses, diagram counts and cuts, and any cut that it still needs."""
    overrides = _build_options(settings, None, None)["settings"]
    from jaxdip.cli.inspect import inspect_source, print_inspection

    print_inspection(inspect_source(source, overrides), json)


@app.command()
def export(
    directory: Annotated[Path, typer.Argument(help="A directory from `prepare` or `fit`.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The model file: .onnx or .savedmodel.")],
    subprocess: Annotated[
        str | None, typer.Option(help='The subprocess to export, such as "g g > t t~ g".')
    ] = None,
    force: Force = False,
) -> None:
    """Export a surrogate as one computation graph that maps momenta to |M|²."""
    configure_jax()
    from jaxdip.api.surrogates import export

    print(
        f"Wrote the surrogate of {export(directory, output, subprocess=subprocess, force=force)} to {output}."
    )


@app.command()
def fit(
    process: Annotated[str, typer.Argument(help='One subprocess, such as "g g > t t~ g", or its run card.')],
    data: Annotated[Path, typer.Argument(help="Momenta and |M|², in a .npz or .h5 file.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The output directory.")],
    steps: Annotated[int, typer.Option(min=1, help="The number of training steps.")] = 20_000,
    times: Annotated[
        tuple[float, float, float] | None,
        typer.Option(
            metavar="EXACT PHASE_SPACE SURROGATE",
            help="Your generator's times per point, for the gain factor f_eff.",
        ),
    ] = None,
    efficiency: Annotated[
        float | None, typer.Option(help="Your generator's one-stage unweighting efficiency.")
    ] = None,
    settings: Settings = None,
    seed: Seed = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train a surrogate on your own momenta and |M|²."""
    overrides = _build_options(settings, seed, None)["settings"]
    from jaxdip.api import surrogates

    surrogates.check_timings(times, efficiency)
    result = surrogates.fit(
        process, data, steps=steps, settings=overrides, seed=seed, output=output, force=force
    )
    printing.print_summary(
        surrogates.summarise_fit(result, times, efficiency) | {"output": str(output)}, json
    )


@app.command()
def report(
    directory: Annotated[Path, typer.Argument(help="A directory from `prepare`.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The HTML file.")] = Path("report.html"),
    seed: Seed = None,
    force: Force = False,
) -> None:
    """Write one HTML page on a prepared generator's training, weights, speed and distributions."""
    configure_jax()
    from jaxdip.studies.report import report

    report(directory, output, seed=seed, force=force)
    print(f"Wrote {output}.")


@app.command()
def merge(
    files: Annotated[list[Path], typer.Argument(help="Event files of independent runs.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The merged file.")],
    force: Force = False,
    json: Json = False,
) -> None:
    """Merge event files that have the same physics settings."""
    from jaxdip.api.merge import merge

    def raise_terminated(*_: object) -> None:
        raise Terminated(f"Terminated while merging into {output}.")

    with handle_sigterm(raise_terminated):  # unwinding removes the temporary file
        summary = merge(files, output, force)
    printing.print_summary(summary | {"output": str(output)}, json)


app.command()(convert)
app.command()(reweight)


def main() -> None:
    """Run the command line, and report each warning or JaxdipError as one line on stderr."""
    warnings.formatwarning = lambda message, *_, **__: f"jaxdip: warning: {message}\n"
    configure_garbage_collector()
    try:
        with exit_on_sigterm():
            app()
    except JaxdipError as error:
        print(f"jaxdip: error: {error}", file=sys.stderr)
        sys.exit(SIGTERM_EXIT_CODE if isinstance(error, Terminated) else 1)

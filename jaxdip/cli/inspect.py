"""The `jaxdip inspect` command: what a source means, without sampling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdip.cli.output import print_summary
from jaxdip.config.card import read_card
from jaxdip.config.description import describe_config
from jaxdip.config.run_config import resolve_config
from jaxdip.errors import CardError
from jaxdip.storage.generators import load_generator


def inspect_source(source: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a source, its subprocesses, and the reasons for which its cuts would be refused."""
    cut_errors: list[CardError] = []
    if ">" not in source and Path(source).is_dir():
        if settings:
            raise CardError("A prepared generator is inspected as it is stored, without --set.")
        generator = load_generator(Path(source), with_functions=False)
        config, functions = generator.config, [each.name for each in generator.function_fingerprints]
    else:
        config, functions = resolve_config(read_card(source, settings), on_cut_error=cut_errors.append), []
    # In reverse order, the diagrams that the check of the cuts built last are still in their cache.
    subprocesses = [
        {
            "name": each.name,
            "process_id": each.process_id,
            "flavour_assignments": len(each.flavours) * (1 + each.mirrored),
            "diagrams": each.diagrams.count_diagrams(),
            "alpha_s_powers": sorted(each.diagrams.strong_powers),
        }
        for each in reversed(config.subprocesses)
    ][::-1]
    return describe_config(config) | {
        "user_functions": functions,
        "subprocesses": subprocesses,
        "missing_cuts": list(dict.fromkeys(map(str, cut_errors))),
    }


def print_inspection(values: dict[str, Any], as_json: bool) -> None:
    """Print the result of `inspect_source`."""
    if as_json:
        print(json.dumps(values))
        return
    print_summary(values | {"subprocesses": None}, False)
    subprocesses = values["subprocesses"]
    print(
        f"\n {len(subprocesses)} subprocesses\n {'line':>4} {'flavours':>9} {'diagrams':>9}  first flavours"
    )
    for each in subprocesses:
        print(
            f" {each['process_id']:>4} {each['flavour_assignments']:>9,} {each['diagrams']:>9,}  {each['name']}"
        )
    for message in values["missing_cuts"]:
        print(f"\n A cut is needed: {message}")

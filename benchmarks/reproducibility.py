"""Check that a refactoring leaves events and cross sections unchanged, bit for bit.

Record with the old code, then compare with the new code on the same machine:

    PYTHONPATH=OLD_CHECKOUT python benchmarks/reproducibility.py record DIRECTORY
    python benchmarks/reproducibility.py compare DIRECTORY

`compare` checks a fresh set-up and the generator that `record` stored. Rounding depends on the processor, so the
digests are not committed.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import jaxdip

EVENT_FIELDS = (
    *("momenta", "weights", "pdg", "colours", "mu_r", "mu_f"),
    *("alpha_s", "resonances", "daughters", "variations"),
)
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "one_stage": ("e+ e- > u u~ g", {"beams.energy": 45.6, "cuts.durham_y": 0.01}),
    "two_stages": ("g g > t t~ g", {"surrogate.model": "default"}),
    "subprocesses": ("p p > e- e+ j", {"cuts.jet_pt": 30.0}),
    "variations": ("u u~ > e- e+ g", {"variations.scales": True, "variations.models": [{"z_width": 2.5}]}),
    "sampled_colours": ("g g > t t~", {"amplitudes.colour": "sampled"}),
    "flow": ("u u~ > t t~", {"sampling.method": "flow"}),
    "mcnn": ("u u~ > t t~", {"sampling.method": "mcnn"}),
}


def compute_digest(source: Any) -> dict[str, Any]:
    """Return the cross section, the two identifiers and a SHA-256 of each array, for 5,000 seeded events."""
    events = jaxdip.generate(source, 5000, seed=2)
    hashes = {name: hashlib.sha256(getattr(events, name).tobytes()).hexdigest() for name in EVENT_FIELDS}
    identifiers = {"physics": events.info.physics, "generator": events.info.generator}
    return {"cross_section": events.cross_section, "error": events.error, **identifiers, **hashes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments, failure_count = parser.parse_args(), 0
    arguments.directory.mkdir(exist_ok=True)
    for name in arguments.cases:
        (process, settings), stored = CASES[name], arguments.directory / name
        output = stored if arguments.mode == "record" else None
        digest = compute_digest(jaxdip.prepare(process, 10_000, settings=settings, seed=1, output=output))
        if arguments.mode == "record":
            stored.with_suffix(".json").write_text(json.dumps(digest, indent=1))
            continue
        expected = json.loads(stored.with_suffix(".json").read_text())
        for label, actual in (("fresh", digest), ("stored", compute_digest(stored))):
            differing = [key for key in expected if actual[key] != expected[key]]
            failure_count += bool(differing)
            print(f"{name} ({label}): {'differs in ' + ', '.join(differing) if differing else 'identical'}")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()

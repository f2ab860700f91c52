"""Sherpa as an external amplitude: a batched NumPy function, momenta → |M|², for g g > t t~ g.

Sherpa's Python module has no build for the Python that jaxdip uses, so it runs in a subprocess:

    python3.13 -m venv sherpa-env && sherpa-env/bin/pip install sherpa-mc==3.0.3b2
    python examples/sherpa_provider.py sherpa-env

As a script, this compares Sherpa with the MadGraph values in tests/data, and then generates events with Sherpa's
amplitude. That takes some minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import ArrayLike, Float

import jaxdip

LEG_COUNT = 5
# Sherpa's |M|² is twice MadGraph's for two incoming gluons, and equal to it for u u~.
IDENTICAL_INCOMING_FACTOR = 2

# The scale is the Z mass, where α_s is the value given. Beams and PDFs do not enter |M|².
CARD = """
BEAMS: 2212
BEAM_ENERGIES: 6500
ME_GENERATORS: [Comix]
ALPHAS: {USE_PDF: 0}
ALPHAS(MZ): 0.118
SCALES: VAR{sqr(91.188)}
PARTICLE_DATA:
  6: {Mass: 173.4, Width: 0, Stable: 1}
  23: {Mass: 91.188}
SHOWER_GENERATOR: None
MI_HANDLER: None
FRAGMENTATION: None
BEAM_REMNANTS: false
INIT_ONLY: 2
PROCESSES:
- 21 21 -> 6 -6 21:
    Order: {QCD: 3, EW: 0}
"""

# Runs in Sherpa's environment, which has no NumPy. It reads and writes one line of JSON for each batch.
# Sherpa logs to stdout, so the responses use a duplicate of that descriptor, and the log is redirected to stderr.
WORKER = """
import json, os, sys

responses = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import Sherpa

generator = Sherpa.Sherpa(1, ["Sherpa"])
generator.InitializeTheRun()
process = Sherpa.MEProcess(generator)
process.Initialize()
for line in sys.stdin:
    values = []
    for momenta in json.loads(line):
        process.SetMomenta(momenta)
        values.append(process.CSMatrixElement())
    print(json.dumps(values), file=responses, flush=True)
"""


class SherpaProvider:
    """|M|² of g g > t t~ g in MadGraph's conventions, at α_s = 0.118 and a top mass of 173.4 GeV.

    Before you change the card to another process, check its factor and its order of legs in the same way
    as `main` does.

    Args:
        environment: the virtual environment that holds sherpa-mc.
    """

    def __init__(self, environment: str | Path) -> None:
        root = Path(environment).resolve()
        modules = sorted(root.glob("lib/python*/site-packages/Sherpa.py"))
        if not modules:
            raise FileNotFoundError(f"sherpa-mc is not installed in {environment}.")
        share, libraries = (modules[0].parent / part / "SHERPA-MC" for part in ("share", "lib64"))
        variables = {
            "SHERPA_SHARE_PATH": str(share),
            "SHERPA_LIBRARY_PATH": str(libraries),
            "LD_LIBRARY_PATH": str(libraries),
            "LHAPDF_DATA_PATH": str(share / "LHAPDF"),
        }
        self._lock = threading.Lock()
        self._directory = tempfile.TemporaryDirectory(prefix="sherpa-")
        directory = Path(self._directory.name)
        (directory / "Sherpa.yaml").write_text(CARD)
        self._log = directory / "log"
        with self._log.open("wb") as log:
            self._worker = subprocess.Popen(
                [root / "bin" / "python", "-I", "-c", WORKER],
                cwd=directory,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self(np.empty((0, LEG_COUNT, 4)))  # Wait for Sherpa, so that a failure raises here.

    def __call__(self, momenta: Float[ArrayLike, "n 5 4"]) -> Float[np.ndarray, " n"]:
        """Momenta are (E, px, py, pz) in GeV, in the order g, g, t, t~, g."""
        momenta = np.asarray(momenta, float)
        if momenta.shape[1:] != (LEG_COUNT, 4):
            raise ValueError(
                f"The momenta must have the shape [n, {LEG_COUNT}, 4], not {list(momenta.shape)}."
            )
        assert self._worker.stdin and self._worker.stdout
        with self._lock:
            print(json.dumps(momenta.tolist()), file=self._worker.stdin, flush=True)
            response = self._worker.stdout.readline()
        if not response:
            raise RuntimeError(f"Sherpa stopped:\n{self._log.read_text(errors='replace')[-2000:]}")
        return np.array(json.loads(response), float) / IDENTICAL_INCOMING_FACTOR

    def close(self) -> None:
        """Stop Sherpa, and remove its working directory."""
        self._worker.kill()
        self._worker.communicate()
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("Usage: python examples/sherpa_provider.py SHERPA_ENVIRONMENT")
    reference = json.loads(
        (Path(__file__).parents[1] / "tests/data/matrix_elements/gg_ttxg.json").read_text()
    )
    with SherpaProvider(sys.argv[1]) as amplitude:
        start = time.perf_counter()
        values = amplitude(reference["momenta"])
        seconds = (time.perf_counter() - start) / len(values)
        difference = np.max(np.abs(values / np.array(reference["m2"]) - 1))
        print(f"At most {difference:.1e} from MadGraph (relative), at {1e3 * seconds:.1f} ms per point")
        external = jaxdip.ExternalAmplitude(amplitude, seconds=0.02)
        events = jaxdip.generate("g g > t t~ g", 500, amplitudes=external, seed=1, progress=True)
    print(events, f"from {events.summary['exact_evaluations']} calls of Sherpa after set-up")


if __name__ == "__main__":
    main()

import ast
import re
import subprocess
import sys
from pathlib import Path

import jaxdip

ROOT = Path(__file__).parents[1]
EXPECTED_NAMES = """
CardError CrossSection Events ExternalAmplitude FileError FlowOptions Generator Integral JaxdipError McnnOptions
MethodComparison MissingExtraError Model ModelError PdfError ProcessError Sampler SamplingError StandardModel
SubprocessIntegrand Surrogate Terminated TrainingData Vegas VegasOptions WeightPolynomial assign_process
build_weight_function compare_methods compute_weight_polynomial cross_section cross_section_function dipoles export
fit generate generate_file integrand integrate iter_events load_model load_pdf matrix_element merge multichannel
prepare rambo rambo_inverse read_events report reweight reweight_file score subprocesses subtracted_integrand unweight
write_events
"""


def test_public_names_exist_and_are_documented():
    assert jaxdip.__all__ == EXPECTED_NAMES.split()
    manual = (ROOT / "docs" / "reference" / "api.md").read_text()
    for name in jaxdip.__all__:
        assert callable(getattr(jaxdip, name)) and re.search(rf"`{name}\b", manual), name


def test_source_parses_as_python_3_12():
    """Accelerator hosts that have only Python 3.12 run jaxdip from a checkout."""
    for path in (ROOT / "jaxdip").rglob("*.py"):
        assert ast.parse(path.read_text(), path, feature_version=(3, 12)).body


IMPORT_SCRIPT = """
import contextlib, inspect, sys
import jaxdip.cli.main
with contextlib.suppress(SystemExit):
    jaxdip.cli.main.app(["generate", "--help"])
assert not {"jax", "numpy"} & sys.modules.keys()
import jaxdip.dipoles.kernels
from jaxdip import dipoles
assert inspect.isfunction(dipoles) and sys.modules["jax"].config.jax_enable_x64
"""


def test_imports_are_lazy():
    """`--help` does not import JAX, and the subpackage `dipoles` does not shadow the function."""
    assert b"--distributed" in subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT])

"""The generation step with an accelerator's batch sizes and tape layout, and on several devices."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxdip

PROCESS = "g g > t t~ g"
# Compiled programs keep their layout, so the back end is patched in a separate process.
ACCELERATOR_SCRIPT = f"""
import jax, numpy, jaxdip
from jaxdip.generation import step
jax.default_backend = lambda: "gpu"
type(jax.devices()[0]).memory_stats = lambda _: {{"bytes_limit": 1 << 30}}
calls, compiled = [], step.generate_compiled_block
step.generate_compiled_block = lambda *arguments: calls.append(arguments) or compiled(*arguments)
generator = jaxdip.prepare("prepared")
events = jaxdip.generate(generator, 200_000, seed=2, threads=1)
assert len(calls) == 1 and calls[0][1].units.batch_count[: calls[0][1].unit_count].sum() > 2
assert "callback" not in str(jax.make_jaxpr(compiled)(*calls[0]))
m2 = jaxdip.matrix_element({PROCESS!r})(events.momenta[:1000])
sigma = [events.summary[key] for key in ("run_cross_section_pb", "run_error_pb")]
numpy.savez("actual.npz", momenta=events.momenta, m2=m2, sigma=sigma)
"""
DEVICES_SCRIPT = """
import itertools, jax, numpy
jax.config.update("jax_num_cpu_devices", 4)
import jaxdip
from jaxdip.api import generate
from jaxdip.generation import stream
generate.get_worker_count = lambda threads: 4
devices, call = set(), stream.BlockGenerator.__call__
stream.BlockGenerator.__call__ = lambda *arguments: devices.add(jax.config.jax_default_device) or call(*arguments)
generator = jaxdip.prepare("prepared")
batches = list(itertools.islice(jaxdip.iter_events(generator, 4096, seed=2), 10))
assert len(devices) == 4
numpy.savez("actual.npz", *jax.tree.leaves(jaxdip.Events.concatenate(jax.device_get(batches))))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    jaxdip.prepare(
        PROCESS, 20_000, seed=1, settings={"amplitudes.helicities": "sampled"}, output=directory / "prepared"
    )
    return directory


def test_amplitudes_and_cross_section_do_not_depend_on_the_layout(directory):
    subprocess.run([sys.executable, "-c", ACCELERATOR_SCRIPT], cwd=directory, check=True)
    actual, generator = np.load(directory / "actual.npz"), jaxdip.prepare(directory / "prepared")
    assert len(actual["momenta"]) == 200_000
    np.testing.assert_allclose(
        actual["m2"], jaxdip.matrix_element(PROCESS)(actual["momenta"][:1000]), rtol=1e-9
    )
    sigma, error = actual["sigma"][0], np.hypot(actual["sigma"][1], generator.error)
    assert abs(sigma - generator.cross_section) < 4 * error < abs(1.1 * sigma - generator.cross_section)


def test_four_devices_give_the_events_of_one(directory):
    subprocess.run([sys.executable, "-c", DEVICES_SCRIPT], cwd=directory, check=True)
    expected = jaxdip.generate(directory / "prepared", 10 * 4096, seed=2, threads=1)
    for pair in zip(np.load(directory / "actual.npz").values(), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair)

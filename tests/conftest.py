import os

import jax
import pytest

import jaxdip
from tests import references

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share any GPU
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Share one temporary cache between all workers and the commands that they start."""
    base = tmp_path_factory.getbasetemp()
    directory = os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR",
        str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"),
    )
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def z_jet():
    """Several subprocesses, mirrored beams and a resonance, in one stage."""
    return jaxdip.prepare(references.get_card_path("pp_emepj"), 20_000, seed=1)


@pytest.fixture(scope="session")
def top_pair_jet():
    """One subprocess, in two stages."""
    return jaxdip.prepare("g g > t t~ g", 20_000, seed=1, settings={"surrogate.model": "default"})

import gc
import os
import sys
import warnings
from unittest import mock

import jax
import pytest

from jaxdip import workers
from jaxdip.cli.main import main
from tests.cli.jobs import prepare_generator


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run `jaxdip` in this process, which saves a start-up, and return its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments, environment=None):
        # The command changes process-wide settings, which must not reach other tests.
        gc_thresholds = gc.get_threshold()
        min_compile_seconds = jax.config.jax_persistent_cache_min_compile_time_secs
        with (
            mock.patch.object(sys, "argv", ["jaxdip", *map(str, arguments)]),
            mock.patch.object(workers, "_launcher_rank", None),
            mock.patch.object(warnings, "formatwarning"),
            mock.patch.dict(os.environ, environment or {}),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
        gc.set_threshold(*gc_thresholds)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", min_compile_seconds)
        return exit_info.value.code, *capsys.readouterr()

    return run_main


@pytest.fixture(scope="session")
def generator_directory(tmp_path_factory):
    return prepare_generator(tmp_path_factory.mktemp("commands"))

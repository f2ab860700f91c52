"""Every public name is documented, and its example runs."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip


@pytest.mark.parametrize("name", jaxdip.__all__)
def test_docstring_has_its_sections(name):
    public = getattr(jaxdip, name)
    docstring = inspect.getdoc(public)
    assert "Example:" in docstring and ">>>" in docstring
    if not inspect.isclass(public):
        signature = inspect.signature(public)
        assert "Args:" in docstring and "Raises:" in docstring
        assert "Returns:" in docstring or signature.return_annotation is None
        assert [each for each in signature.parameters if f"{each}:" not in docstring] == []


@pytest.mark.parametrize("name", jaxdip.__all__)
def test_examples_print_what_they_show(name, tmp_path, monkeypatch):
    public, runner = getattr(jaxdip, name), doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    namespace = {"jaxdip": jaxdip, "jax": jax, "jnp": jnp, "np": np}
    for index, test in enumerate(doctest.DocTestFinder().find(public, name, globs=namespace)):
        (tmp_path / str(index)).mkdir()
        monkeypatch.chdir(tmp_path / str(index))
        runner.run(test)
    assert runner.tries and not runner.failures

"""jaxdip: a differentiable LHC event generator. Importing it enables JAX's 64-bit mode."""

import os
import sys

import lazy_loader

from jaxdip.version import __version__ as __version__

# Importing JAX takes most of a second, which `jaxdip --help` does not need.
if "jax" in sys.modules:
    sys.modules["jax"].config.update("jax_enable_x64", True)
else:
    os.environ["JAX_ENABLE_X64"] = "1"

# The public names are listed in __init__.pyi. From release 0.6, lazy-loader keeps the subpackage `dipoles`
# from shadowing the function of that name.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

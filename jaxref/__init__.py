"""The float64 reference for language models, in functional JAX.

Importing it changes no JAX flag. Bad input raises a subclass of `JaxrefError`. `__init__.pyi` lists the public names.
Each is imported on first use, so that `jaxref --help` does not wait for JAX.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, _NAMES = lazy_loader.attach_stub(__name__, __file__)
# `open` is left out, so that `from jaxref import *` does not hide the built-in, and `plots` since it needs an extra.
__all__ = sorted({*_NAMES} - {"open", "plots"})

"""The float64 reference for language models, in functional JAX.

Names are imported on first use, so that `jaxref --help` does not wait for JAX.
"""

import ast
import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxref import ops as ops, plots as plots, testing as testing
    from jaxref.checkpoint.source import MemorySource as MemorySource, Source as Source
    from jaxref.diagnosis.backward.checking import check_grads as check_grads
    from jaxref.diagnosis.backward.report import GradientReport as GradientReport
    from jaxref.diagnosis.checking import check as check
    from jaxref.diagnosis.functions.checking import check_function as check_function
    from jaxref.diagnosis.functions.report import FunctionReport as FunctionReport
    from jaxref.diagnosis.report import Report as Report
    from jaxref.errors import (
        CapacityError as CapacityError,
        CheckpointError as CheckpointError,
        InputError as InputError,
        JaxrefError as JaxrefError,
        UnsupportedError as UnsupportedError,
    )
    from jaxref.evaluation.from_python import evaluate as evaluate
    from jaxref.gradients import AttnGrads as AttnGrads, attn_grads as attn_grads, grads as grads
    from jaxref.hooks.calls import RoundingCall as RoundingCall, RoutingCall as RoutingCall
    from jaxref.hooks.modes import (
        Activations as Activations,
        Arithmetic as Arithmetic,
        KVStorage as KVStorage,
        StateStorage as StateStorage,
    )
    from jaxref.loading.opening import open as open
    from jaxref.looking import sites as sites
    from jaxref.model import Model as Model, load as load
    from jaxref.pure import (
        Output as Output,
        flip_table as flip_table,
        forward as forward,
        log_probs as log_probs,
        loss as loss,
        unembed as unembed,
    )
    from jaxref.reference import Reference as Reference
    from jaxref.spec import Spec as Spec
    from jaxref.state import State as State, init_state as init_state
    from jaxref.text.tokenizer import load_tokenizer as load_tokenizer

__version__ = "0.1.0"

# The imports above are the one list of public names.
_MODULE_OF = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[__name__])))
    if isinstance(node, ast.ImportFrom) and node.module != "typing"
    for alias in node.names
}
# `open` is left out, so that `from jaxref import *` does not hide the built-in, and `plots` since it needs an extra.
__all__ = sorted(_MODULE_OF.keys() - {"open", "plots"})


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'jaxref' has no attribute {name!r}")
    if _MODULE_OF[name] == __name__:
        return importlib.import_module(f"jaxref.{name}")
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*_MODULE_OF, "__version__"})

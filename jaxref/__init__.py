"""The float64 reference for language models, in functional JAX.

Importing it changes no JAX flag. Bad input raises a subclass of `JaxrefError`.
Names are imported on first use, so that `jaxref --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxref import ops as ops, plots as plots, testing as testing
    from jaxref.checkpoint.source import MemorySource as MemorySource, Source as Source
    from jaxref.diagnosis.backward.check import check_grads as check_grads
    from jaxref.diagnosis.check import check as check
    from jaxref.diagnosis.functions.check import check_function as check_function
    from jaxref.diagnosis.reports.arrays import FunctionReport as FunctionReport, GradientReport as GradientReport
    from jaxref.diagnosis.reports.forward import Report as Report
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
    from jaxref.model import Model as Model
    from jaxref.pure import (
        Output as Output,
        flip_table as flip_table,
        forward as forward,
        init_state as init_state,
        log_probs as log_probs,
        loss as loss,
        sites as sites,
        unembed as unembed,
    )
    from jaxref.reference import Reference as Reference, load as load, load_tokenizer as load_tokenizer
    from jaxref.spec import Spec as Spec
    from jaxref.state import State as State

__version__ = "0.2.0"

_SUBMODULES = ("ops", "plots", "testing")
_EXPORTS = {
    "checkpoint.source": ("MemorySource", "Source"),
    "diagnosis.backward.check": ("check_grads",),
    "diagnosis.reports.arrays": ("FunctionReport", "GradientReport"),
    "diagnosis.check": ("check",),
    "diagnosis.functions.check": ("check_function",),
    "diagnosis.reports.forward": ("Report",),
    "errors": ("CapacityError", "CheckpointError", "InputError", "JaxrefError", "UnsupportedError"),
    "evaluation.from_python": ("evaluate",),
    "gradients": ("AttnGrads", "attn_grads", "grads"),
    "hooks.calls": ("RoundingCall", "RoutingCall"),
    "hooks.modes": ("Activations", "Arithmetic", "KVStorage", "StateStorage"),
    "loading.opening": ("open",),
    "model": ("Model",),
    "pure": ("Output", "flip_table", "forward", "init_state", "log_probs", "loss", "sites", "unembed"),
    "reference": ("Reference", "load", "load_tokenizer"),
    "spec": ("Spec",),
    "state": ("State",),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
# `open` is left out, so that `from jaxref import *` does not hide the built-in, and `plots` since it needs an extra.
__all__ = sorted({*_MODULE_OF, *_SUBMODULES} - {"open", "plots"})


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxref.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'jaxref' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxref.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*_MODULE_OF, *_SUBMODULES, "__version__"})

"""Runs transformers with nothing computed below float64.

`model.double()` only widens the stored tensors. The modelling code still asks for float32 by name
in norms, rotary tables, softmax, routers and the gated-delta rule. `true_float64()` answers every
such request with float64, and raises if any operator nevertheless yields a narrower float.
Build the model inside the context as well as running it there: `inv_freq` is made at construction.
"""

import contextlib
import copy

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def _widen(value):
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class Widen(TorchFunctionMode):
    """Rewrites `.float()` and every float32 dtype argument to float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        elif func is torch.nn.functional.softplus:
            # Above its threshold softplus returns x. The default, 20, is off by 2e-9.
            kwargs = {"threshold": 40.0, **(kwargs or {})}
        return func(*map(_widen, args), **{name: _widen(value) for name, value in (kwargs or {}).items()})


class Audit(TorchDispatchMode):
    """Sees each operator, backward ones included, and raises on one that touches a narrow float."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs, result)):
            inexact = isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())
            if inexact and leaf.dtype not in WIDER.values():
                raise AssertionError(f"{func} touched a {leaf.dtype} tensor")
        return result


@contextlib.contextmanager
def true_float64(audit=True):
    """Inside, torch computes in float64 only. `audit=False` saves the time of checking each operator."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widen(), Audit() if audit else contextlib.nullcontext():
            yield
    finally:
        torch.set_default_dtype(default)


def build(model_class, config, state):
    """A float64 model with eager attention and experts, constructed under the audit."""
    config = copy.deepcopy(config)
    # Apertus first makes its activation's scalars in bfloat16. Running it is audited all the same.
    with true_float64(audit=config.model_type != "apertus"):
        model = model_class._from_config(
            config, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
        )
    model.load_state_dict(state)  # widening the stored weights is exact
    return model.eval()


def load(folder, config=None):
    """The checkpoint in `folder` as a float64 model. Run it inside `true_float64()`."""
    config = config or transformers.AutoConfig.from_pretrained(folder)
    # Some releases name classes of their own, which transformers runs as another.
    model_class = getattr(transformers, config.architectures[0], None) or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    stored, problems = model_class.from_pretrained(
        folder, config=copy.deepcopy(config), dtype=torch.float64, output_loading_info=True
    )
    # transformers knows a release's draft layer by its number, which a smaller model's has not.
    drafts = f"model.layers.{config.get_text_config().num_hidden_layers}."
    problems["unexpected_keys"] = [key for key in problems["unexpected_keys"] if not key.startswith((drafts, "mtp."))]
    assert not any(problems.values()), problems
    return build(model_class, config, stored.state_dict())


def logits(model, tokens):
    """NumPy float64 [positions, vocabulary], from a model that `build` or `load` made."""
    with true_float64(), torch.no_grad():
        return model(torch.tensor([list(map(int, tokens))])).logits[0].numpy()

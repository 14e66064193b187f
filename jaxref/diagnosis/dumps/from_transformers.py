"""Runs a model of transformers', and keeps its values at the sites where they are certainly jaxref's.

Its modules are found by the names of their weights, which the family's layout gives. torch is the caller's own.
"""

import contextlib
import functools
import inspect
import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

from jaxref.architectures.registry import spec_from_config
from jaxref.boundary.tokens import check_range, whole_numbers
from jaxref.checkpoint.source import MemorySource
from jaxref.diagnosis.dumps.sites import normed_stream, stream_after
from jaxref.diagnosis.dumps.values import without_batch
from jaxref.errors import InputError
from jaxref.hooks.sites import Site
from jaxref.layers.block import FEED_FORWARD, MIXER, Block, Sublayer
from jaxref.loading.layout import lay_out
from jaxref.loading.vision import vision_of
from jaxref.running.patches import COUNTS, OF_THE_TOKENS, TOKEN_TYPES
from jaxref.running.placeholders import placeholder_of
from jaxref.running.watching import named_sites
from jaxref.spec import VISION, Spec

# A sublayer's module, where transformers renames a release's tensors as it loads them.
IN_MEMORY = {MIXER: "self_attn", FEED_FORWARD: "mlp"}


def dump_transformers(model: Any, tokens: Any, images: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Runs a transformers model once, and gives what it computed as arguments for `jaxref.check`.

    Args:
        model: A causal language model. It runs as it is, on its own device and with its own kernels, and is left
            unchanged.
        tokens: Ids, [time].
        images: The processor's outputs for these tokens. The result then has them too, and the tower's streams.

    Returns:
        A dict of `tokens`, `logits`, `layers` and `sites`, in torch tensors. `layers` is the embedding and the stream
        after each block, or None if transformers holds the stream in another shape.

    Examples:
        >>> jaxref.check(jaxref.load(name), **jaxref.testing.dump_transformers(engine, tokens), precision="bf16")
    """
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module) and hasattr(model, "get_output_embeddings")):
        raise InputError(f"dump_transformers needs a model of transformers', not a {type(model).__name__}")
    if model.get_output_embeddings() is None:
        raise InputError("the model has no head: load it with AutoModelForCausalLM")
    config = json.loads(model.config.to_json_string()) | {"architectures": None}
    spec = spec_from_config(config, "the model's config")
    ids = without_batch("tokens", whole_numbers("tokens", tokens), 1)
    check_range(ids, spec.vocab, spared=placeholder_of(spec, images))
    ids = torch.tensor(ids.tolist(), device=model.get_input_embeddings().weight.device)

    with contextlib.ExitStack() as stack, torch.no_grad():
        recorder = Recorder(spec, len(ids), stack)
        _watch_model(recorder, model, spec)
        in_tower = _watch_tower(model, spec, stack) if images else {}
        logits = model(ids[None], use_cache=False, **_inputs(model, spec, ids, images) if images else {}).logits
    sites = {name: recorder.sites[name] for name in named_sites(spec) if name in recorder.sites}
    layers = [sites.get(name) for name in ("embedding", *(stream_after(layer) for layer in range(spec.layers)))]
    whole = all(layer is not None for layer in layers)
    dump = {"tokens": ids.cpu(), "logits": logits.cpu(), "layers": layers if whole else None, "sites": in_tower | sites}
    return dump | {"images": images} if images else dump


def _inputs(model: Any, spec: Spec, ids: Any, images: Mapping[str, Any]) -> dict[str, Any]:
    """Without token types, transformers reads an image as causally as text, or refuses it."""
    torch, takes = sys.modules["torch"], inspect.signature(model.forward).parameters
    given = {name: each for name, each in images.items() if name not in (*OF_THE_TOKENS, *COUNTS)}
    types = {name: (ids[None] == placeholder_of(spec, images)).long() for name in TOKEN_TYPES if name in takes}
    return {name: torch.as_tensor(each, device=ids.device) for name, each in given.items()} | types


def _watch_tower(model: Any, spec: Spec, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Gives a dict that the run fills. What the last merger makes is in the embedding."""
    sites, modules = dict[str, Any](), dict(model.named_modules())
    lists = {name: each for name, each in modules.items() if "vis" in name and type(each).__name__ == "ModuleList"}
    blocks = next(each for name, each in lists.items() if name.endswith(("blocks", "layers")))
    mergers = [each for name, own in lists.items() if "deepstack" in name for each in own[: vision_of(spec).deepstack]]

    def keep(name: str, tensor: Any) -> None:
        sites[f"{VISION}.{name}"] = (tensor[0] if isinstance(tensor, tuple) else tensor).detach().to("cpu", copy=True)

    stack.callback(blocks[0].register_forward_pre_hook(lambda _, args: keep("embedding", args)).remove)
    for prefix, own in (("", blocks), ("deepstack.", mergers)):
        for number, module in enumerate(own):
            hook = functools.partial(lambda name, _, args, result: keep(name, result), f"{prefix}{number}.out")
            stack.callback(module.register_forward_hook(hook).remove)
    return sites


class Recorder:
    """Keeps a tensor under a site's name, if the model declares that site and the tensor has its size."""

    def __init__(self, spec: Spec, time: int, stack: contextlib.ExitStack) -> None:
        self._declared, self._time, self._stack = named_sites(spec), time, stack
        self.sites: dict[str, Any] = {}
        self._attentions: dict[Any, tuple[str, float]] = {}

    def keep(self, name: str, tensor: Any) -> None:
        if name in self._declared and hasattr(tensor, "numel"):
            shape = self._declared[name][1].shape(1, self._time, self._time)
            if tensor.ndim == 4 and tensor.shape[1:3] == (1, self._time):  # Gemma 3n's streams come before the batch
                tensor = tensor.movedim(0, 2)
            if tensor.numel() == math.prod(shape):  # a copy, since the model may go on to change it in place
                self.sites[name] = tensor.detach().reshape(shape).to("cpu", copy=True).contiguous()

    def input_of(self, module: Any, name: str) -> None:
        def hook(_: Any, args: tuple, kwargs: dict) -> None:
            self.keep(name, args[0] if args else kwargs.get("hidden_states"))

        if module is not None:
            self._stack.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)

    def output_of(self, module: Any, name: str, choose: Callable[[Any], Any] = lambda results: results[0]) -> None:
        def hook(_: Any, args: tuple, result: Any) -> None:
            self.keep(name, choose(result if isinstance(result, tuple | list) else (result,)))

        if module is not None:
            self._stack.callback(module.register_forward_hook(hook).remove)

    def operands_of_attention(self, module: Any, prefix: str, scale: float) -> None:
        """Queries, keys and values pass through no module, but are the arguments of the function that attends."""
        self._attentions[module], source = (prefix, scale), sys.modules[type(module).__module__]
        functions = getattr(source, "ALL_ATTENTION_FUNCTIONS", None)
        if functions is not None and not isinstance(functions, WatchedFunctions):
            watched = WatchedFunctions(functions, self._attend)
            self._stack.enter_context(mock.patch.object(source, "ALL_ATTENTION_FUNCTIONS", watched))

    def _attend(self, function: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if module in self._attentions:
            prefix, scale = self._attentions[module]
            scaled_already = not math.isclose(kwargs.get("scaling") or scale, scale, rel_tol=1e-6)
            for name, tensor in list(zip(("query", "key", "value"), args, strict=False))[scaled_already:]:
                self.keep(prefix + name, tensor.transpose(1, 2))
        return function(module, *args, **kwargs)


class WatchedFunctions:
    """Stands for transformers' table of attention functions. Each is called through `watch`."""

    def __init__(self, functions: Any, watch: Callable[..., Any]) -> None:
        self._functions, self._watch = functions, watch

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._watch, self._functions[name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(self._watch, self._functions.get_interface(*args, **kwargs))


def _watch_model(recorder: Recorder, model: Any, spec: Spec) -> None:
    layout, blocks = lay_out(spec, MemorySource({}), check=False), _blocks_of(model, spec)
    recorder.input_of(blocks[0], "embedding")
    for layer, (block, module) in enumerate(zip(spec.blocks, blocks, strict=True)):
        paths = {
            role: at.names[0].partition(f".{layer}.")[2].rpartition(".")[0] for role, at in layout.of(layer).items()
        }
        for sublayer in block.sublayers:
            if sublayer.name in IN_MEMORY:
                _watch_sublayer(recorder, f"{layer}.", block, sublayer, spec.width, module, paths)
        recorder.output_of(module, stream_after(layer))
    if spec.head.divisor == 1:
        recorder.input_of(model.get_output_embeddings(), normed_stream(spec))
    else:  # MiniCPM3 divides what the head reads, where the others divide the logits
        recorder.output_of(model.get_decoder(), normed_stream(spec), lambda results: results[0][0])


def _blocks_of(model: Any, spec: Spec) -> Any:
    for module in model.get_decoder().modules():
        if type(module).__name__ == "ModuleList" and len(module) == spec.layers:
            return module
    raise InputError(f"the model has no list of the {spec.layers} blocks that its config describes")


def _watch_sublayer(
    recorder: Recorder, layer: str, block: Block, sublayer: Sublayer, width: int, root: Any, paths: dict[str, str]
) -> None:
    """`paths` has, for each role, the name of its module within the block's `root`."""
    modules, prefix = dict(root.named_modules()), f"{layer}{sublayer.name}."

    def module_of(role: str) -> Any:
        return modules.get(paths[role]) if paths.get(role) else None

    sites = [each for each in sublayer.layer.declare(width) if isinstance(each, Site)]
    operands = {site.role: site.call for site in sites if site.role}
    owners = {paths[role].partition(".")[0] for role in operands}
    owner = owners.pop() if len(owners) == 1 else None
    owner = IN_MEMORY[sublayer.name] if owner and owner not in modules else owner
    own = modules.get(owner) if owner else None

    if sublayer.name == FEED_FORWARD and not sublayer.beside and block.streams == 1:
        recorder.input_of(module_of("ffn_norm"), f"{layer}middle")
    if sublayer.input_scale == 1:
        recorder.input_of(own, f"{prefix}in")
    if own is not None and (scale := next((site.scale for site in sites if site.scale), None)):
        recorder.operands_of_attention(own, prefix, scale)
    for name, call in (("heads", "mixer_out"), ("hidden", "ffn_hidden")):
        if len(readers := [role for role in operands if operands[role] == call]) == 1:
            recorder.input_of(module_of(readers[0]), prefix + name)
    if "router" in operands and owner:
        router = modules.get(f"{owner}.{paths['router'].partition('.')[2]}")
        recorder.output_of(router, f"{prefix}router", _logits_among)
    if sublayer.scale == 1:
        last = module_of(f"{sublayer.name}_output_norm") if sublayer.output_norm else own
        recorder.output_of(last, f"{prefix}out")


def _logits_among(results: Any) -> Any:
    """A router also gives weights, which are never negative, and the numbers of experts."""
    signed = [each for each in results if hasattr(each, "numel") and each.is_floating_point() and (each < 0).any()]
    return signed[0] if len(signed) == 1 else None

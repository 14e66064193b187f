"""The first GLM-4: no norms after its layers. In GGUF, ChatGLM 2 and 3 are here too."""

from functools import partial

from jaxref.architectures import Family, Settings, names
from jaxref.architectures.families import glm4, llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    if settings.gguf:
        settings.note("llama.cpp's converter writes its own rms_norm_eps and rope_theta, whatever the config had")
    return llama.decoder(settings, "glm", glm4.attention(settings))


tensor_names = partial(names.fused_gate_up, "mlp.gate_up_proj.weight")
FAMILY = Family(
    "glm", describe, ("glm",), ("chatglm",), glm4.DEFAULTS, tensor_names, glm4.gguf_names, pairs_neighbours=True
)

"""transformers as an engine under test: what its users would dump."""

import torch
import transformers

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def load(name, precision, attention="sdpa"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=DTYPES[precision], attn_implementation=attention
    ).eval()


def dump(engine, tokens):
    """The logits and the hidden states, as they come."""
    with torch.no_grad():
        out = engine(torch.as_tensor(tokens, dtype=torch.long)[None], output_hidden_states=True)
    return out.logits, out.hidden_states

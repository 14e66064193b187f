"""Runs llama.cpp's converter on checkpoints without their tokenizers, and by default without draft layers.

    python run_converter.py LLAMA_CPP_SOURCE '[["folder", "--outfile", "model.gguf"], ...]'

It needs a process of its own, since it brings its own version of the gguf package. With the flag --as-written, the
converter reads config.json itself, as it does when transformers does not know the model. With --with-tokenizer, it
converts the tokenizer too, and with --with-drafts the draft layers.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

OWN_FLAGS = ("--as-written", "--with-tokenizer", "--with-drafts")


def keeping_rotary_pct(load_hparams):
    """The converter needs this key of GPT-NeoX's, which transformers now renames as it reads a config."""

    def load(folder, *arguments, **options):
        stored = json.loads((folder / "config.json").read_text())
        kept = {key: value for key, value in stored.items() if key == "rotary_pct"}
        return kept | load_hparams(folder, *arguments, **options)

    return staticmethod(load)


def main(source, commands):
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    converter = runpy.run_path(str(source / "convert_hf_to_gguf.py"))
    converter["ModelBase"].load_hparams = keeping_rotary_pct(converter["ModelBase"].load_hparams)
    for arguments in commands:
        config = json.loads((Path(arguments[0]) / "config.json").read_text())
        model_class = converter["get_model_class"](config["architectures"][0])
        is_mistral4 = config.get("text_config", {}).get("model_type") == "mistral4"
        # Mistral 3's class hands over to one of these.
        writer_class = getattr(model_class, "Mistral4Model" if is_mistral4 else "Ministral3Model", model_class)
        no_vocabulary = mock.patch.object(writer_class, "set_vocab", lambda self: self._set_vocab_none())
        # It cannot read MiMo's config as transformers completes it, so it gets the file as it is.
        as_written = config if config.get("model_type") == "mimo_v2_flash" else None
        converter["ModelBase"].load_hparams_guess = lambda folder, found=as_written: found
        no_drafts = (
            ["--no-mtp"] if model_class.supports_mtp_export and not {"--with-drafts", "--mmproj"} & {*arguments} else []
        )
        sys.argv = ["convert_hf_to_gguf.py", *(each for each in arguments if each not in OWN_FLAGS), *no_drafts]
        unknown = mock.patch("transformers.AutoConfig.from_pretrained", side_effect=ValueError)
        # One architecture's own tensor names would otherwise stay in this table, and hide those of the next.
        same_names = mock.patch.dict(converter["gguf"].TensorNameMap.block_mappings_cfg)
        vocabulary = contextlib.nullcontext() if "--with-tokenizer" in arguments else no_vocabulary
        with same_names, vocabulary, unknown if "--as-written" in arguments else contextlib.nullcontext():
            converter["main"]()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))

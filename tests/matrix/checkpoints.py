"""A tiny checkpoint of any registered family, made from its config in tests/architectures/variants.py."""

from jaxref.architectures.registry import spec_from_config
from jaxref.loading.fresh import random_tensors
from tests.architectures.variants import family_config
from tests.checkpoint.tiny import write_folder


def write_checkpoint(family, folder):
    config = family_config(family)
    return write_folder(folder, config, random_tensors(spec_from_config(config)))

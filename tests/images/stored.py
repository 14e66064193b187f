"""The tiny models of tests/data/images, each with two images and transformers' logits in true float64."""

import functools

import numpy as np

import jaxref
from tests.cases import DATA

FOLDER = DATA / "images"
IMAGE = 45


@functools.cache
def model_of(name):
    return jaxref.load(FOLDER / name)


def case_of(name):
    """Its tokens, its images and its logits."""
    with np.load(FOLDER / name / "expected.npz") as stored:
        images = dict(stored)
    return images.pop("tokens"), images, images.pop("logits")

"""Run by test_resuming.py: bakes on four devices, once to the end and once until it is killed in mid-save."""

import os
import signal
import sys
from pathlib import Path

import jax

from jaxref_training import bake, baking, checkpoints
from tests.training.cases import LLAMA, MASK

corpus, folder = map(Path, sys.argv[1:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
baking.plot_curves = lambda path, record: None
bake(LLAMA, corpus, folder / "whole", devices=4, **MASK)


def kill_at_the_last_save(path, deep=True):
    if deep and (folder / "killed" / "checkpoints" / "step-6").exists():
        os.kill(os.getpid(), signal.SIGKILL)


checkpoints.sync = kill_at_the_last_save
bake(LLAMA, corpus, folder / "killed", devices=4, **MASK)

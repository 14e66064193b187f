"""Run by test_devices.py in a process with four virtual devices. Prints what it finds as JSON."""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxref
from jaxref.kernels import tiles as tuning
from jaxref.loading.opening import open_checkpoint
from jaxref.running.devices import Devices
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from tests.evaluation.tiny import CONFORMANCE, WINDOW, result, run

ids, llama = Path(sys.argv[1]), CONFORMANCE / "llama"
window, found = ("--window", WINDOW), {}
found["copies"] = result("eval", llama, ids, *window)
found["shares"] = result("eval", CONFORMANCE / "qwen3_moe", ids, *window, "--shard-weights")
found["streamed"] = result("eval", llama, ids, *window, "--cache-budget", "100kB")
found["over budget"] = run("eval", llama, ids, "--cache-budget", "100kB", "--devices", 4).err
found["itself"] = result("compare", llama, llama, ids, *window)
with mock.patch.object(tuning, "CPU", dataclasses.replace(tuning.CPU, chunk=16)):
    arguments = "--shard-weights", "--devices", 3, "--max-windows", 2, "--window", 33
    found["chunks"] = result("eval", CONFORMANCE / "qwen3_5", ids, *arguments)
asked = ids.with_name("asked.jsonl"), *window, "--adapter", ids.with_name("adapter"), "--shard-weights"
found["choices"] = result("eval", ids.with_name("model"), *asked)

with jax.enable_x64(True):
    executor = Devices(shard_weights=True).executor(open_checkpoint(llama))
    leaves = jax.tree.leaves((executor.placed.outer, executor.placed.blocks))
    found["held"] = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)
    tokens = np.load(ids)
    found["decoded"] = Reader(executor).next_logits([tokens[:5], tokens[5:7]], Options(WINDOW)).tolist()

    model = jaxref.load(llama)

    def own(model, tokens):
        return jaxref.forward(model, jaxref.init_state(model.spec, 1, 4), tokens).logits

    found["pmap"] = np.asarray(jax.pmap(own, in_axes=(None, 0))(model, tokens[:16].reshape(4, 1, 4))).tolist()
print(json.dumps(found))

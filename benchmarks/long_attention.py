"""The cost of judging attention of [1, 2048, 8, 64], with gradients: `python -m benchmarks.long_attention`."""

import argparse
import resource
import time

import torch

import jaxref
from tests.peers.torch_kernels import KERNELS, TYPES, Case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=TYPES, default="bf16")
    parser.add_argument("--fused", action="store_true")
    arguments = parser.parse_args()
    *drawn, out_grad = torch.randn(4, 1, 2048, 8, 64, generator=torch.manual_seed(0)).to(TYPES[arguments.precision])
    case = Case(KERNELS["attention"], dict(zip(("queries", "keys", "values"), drawn, strict=True)), out_grad)
    results = case.fused()
    wall, cpu = time.perf_counter(), time.process_time()
    print(jaxref.check_function(case.kernel.function, case.operands, results, out_grad=out_grad, **vars(arguments)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} CPU s, {peak:.1f} GB at the peak")


if __name__ == "__main__":
    main()

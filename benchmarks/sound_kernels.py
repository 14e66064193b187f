"""Judges kernels' results that were saved on another machine: `python -m benchmarks.sound_kernels FOLDER`.

The folder has a cases.json, and a CASE.safetensors for each. `operands.py` beside it draws a case's operands.
"""

import argparse
import json
import runpy
from pathlib import Path

from safetensors.torch import load_file

import jaxref
from jaxref.ops import pure

FUNCTIONS = {
    "attention": pure.attention,
    "conv": pure.conv_forward,
    "matmul": lambda a, b: a @ b,
    "rms_norm": pure.rms_norm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fused", action="store_true", help="declare it, and leave out the kernels that are not")
    arguments = parser.parse_args()
    draw, verdicts = runpy.run_path(str(arguments.folder.parent / "operands.py"))["operands"], []
    for case in json.loads((arguments.folder / "cases.json").read_text()):
        if arguments.fused and (case["kernel"] in ("eager", "fast_accum") or case["precision"] in ("f32", "tf32")):
            continue
        operands, results = draw(case) | case["options"], load_file(arguments.folder / f"{case['case']}.safetensors")
        options = {"precision": case["precision"], "out_grad": operands.pop("out_grad", None), "fused": arguments.fused}
        report = jaxref.check_function(FUNCTIONS[case["op"]], operands, results, **options)
        worst = max(finding.share_of_limit for finding in report.results.values())
        print(f"{case['case']}: {report.verdict}, at {worst:.2f} of the limit", flush=True)
        verdicts.append(report.verdict)
    print(f"called a fault: {verdicts.count('fault')} of {len(verdicts)}")


if __name__ == "__main__":
    main()

"""lm-evaluation-harness's command line, with nothing computed below float64."""

from lm_eval.__main__ import cli_evaluate

from tests.peers.true_float64 import true_float64

if __name__ == "__main__":
    with true_float64():
        cli_evaluate()

"""The curves of a bake, if matplotlib is installed."""

from pathlib import Path

from jaxref.evaluation.scoring import perplexity
from jaxref_training.record import History


def plot_curves(path: Path, record: History) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    training, held_out, *masked = figure.subplots(1, 3 if "mask" in record.phases else 2, sharex=True)
    start = 0
    for name, phase in record.phases.items():
        steps = [start + score.step for score in phase.scores]
        training.plot(range(start + 1, start + len(phase.losses) + 1), phase.losses, linewidth=0.8)
        held_out.plot(steps, [perplexity(score.loss) for score in phase.scores], ".-", label=name)
        held_out.plot(start + phase.chosen.step, perplexity(phase.chosen.loss), "ko", fillstyle="none", markersize=9)
        for axes in masked:
            axes.plot(steps, [100 * score.masked for score in phase.scores], ".-")
            axes.set(title="neurons off, %", xlabel="step")
        start += len(phase.losses)
    training.set(title="training loss", xlabel="step")
    held_out.set(title="held-out perplexity (the chosen are ringed)", xlabel="step")
    held_out.legend()
    figure.savefig(path, dpi=110)

"""Says which sublayer of a faulty block is suspect, where the error shows it. The figures are fitted."""

from dataclasses import replace

import numpy as np

from jaxref.diagnosis.dumps.sites import stream_after
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.engine.substitution import Substitute
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.scores import NOTICEABLE
from jaxref.hooks.sites import Holds
from jaxref.layers.block import MIXER

PLAIN = 4.0  # times the floor
ALIGNED, CLEARLY = 0.35, 2.5  # a cosine between the error and a sublayer's output, and its lead over any other's


def suspect_sublayer(judgement: Judgement) -> str | None:
    stage, simulator = judgement.stage, judgement.standard.simulator
    if stage.layer is None or not stage.site:
        return None
    names = [sublayer.name for sublayer in simulator.spec.blocks[stage.layer].sublayers]
    inside = [name for name in stage.substitutes if simulator.sites[name][0] == stage.layer and name != stage.site]
    if len(stage.layers) > 1 and stream_after(stage.layer - 1) not in stage.substitutes:
        return None
    if stage.site != stream_after(stage.layer) or inside:
        return None  # the site says more
    if len(names) == 1:
        return names[0]
    if MIXER in names and _spares_the_first_position(judgement):
        return MIXER
    return _aligned_with(judgement, names)


def _spares_the_first_position(judgement: Judgement) -> bool:
    """A feed-forward treats all positions alike. A mixer has nothing to mix at the first."""
    scores = judgement.scores.positions
    if judgement.stage.first_position or len(scores) < 8:
        return False
    # A trained model keeps a huge vector there, whose rounding can hide an error that shows everywhere else.
    as_if_first = scores[1:] * np.minimum(judgement.floor_sizes[1:] / judgement.floor_sizes[0], 1)
    return bool(scores[0] < NOTICEABLE and (as_if_first > PLAIN * max(scores[0], 0.5)).mean() > 0.9)


def _aligned_with(judgement: Judgement, names: list[str]) -> str | None:
    """A wrong output less the right one lies partly along the right one."""
    stage, error = judgement.stage, judgement.error(judgement.exact).astype(np.float64)
    simulator = judgement.standard.simulator
    sites = {
        name: site for name, (at, site) in simulator.sites.items() if at == stage.layer and site.holds is Holds.UPDATE
    }
    if any(site.width != error.shape[1] for site in sites.values()):
        return None
    unknown = Values(np.zeros(error.shape, np.float32), known=np.zeros(error.shape, bool))
    watched = {name: Substitute.of(site, unknown, len(stage.tokens)) for name, site in sites.items()}
    run = simulator.start(replace(stage, substitutes={**stage.substitutes, **watched}), judgement.standard.trial)
    outputs = np.stack([simulator.read(run, replace(stage, end="site", site=name)) for name in sites], axis=-1)
    if not (loud := judgement.scores.positions > NOTICEABLE).any():
        return None
    outputs, error = outputs[loud], error[loud]
    factors = (np.linalg.pinv(outputs) @ error[..., None])[..., 0]
    sizes = np.linalg.norm(outputs, axis=1) / (np.linalg.norm(error, axis=1, keepdims=True) + 1e-300)
    cosines, factors = np.abs(np.median(factors * sizes, axis=0)), np.abs(np.median(factors, axis=0))
    best = int(cosines.argmax())
    if cosines[best] < max(ALIGNED, 3 / np.sqrt(error.size), CLEARLY * np.delete(cosines, best).max()):
        return None
    # A later sublayer also goes wrong when what it reads does. The earlier ones must then be plainly right.
    onset = judgement.scores.onset
    from_some_position_on = onset > 0 and loud[onset:].mean() > 0.75
    doubtful = best > 0 and (from_some_position_on or factors[:best].max() * CLEARLY > factors[best])
    return None if doubtful else names[best]

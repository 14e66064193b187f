"""Rows of several sequences, and what those give alone."""

import numpy as np

import jaxref


def ids_of(lengths):
    return np.concatenate([np.arange(length) for length in lengths])


def sequences_of(tokens, lengths):
    return np.split(tokens, np.cumsum(lengths)[:-1])


def logits_alone(model, tokens, lengths, **state):
    """Each sequence is a row of its own, in a run that is not packed."""
    rows = np.stack([np.pad(each, (0, max(lengths) - len(each))) for each in sequences_of(tokens, lengths)])
    logits = np.asarray(jaxref.forward(model, jaxref.init_state(model, len(rows), **state), rows, lengths).logits)
    return np.concatenate([own[:length] for own, length in zip(logits, lengths, strict=True)])


def scores_of(logits, tokens, ids):
    """What `log_probs` should give."""
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.where(ids[1:] > 0, log_probs[np.arange(len(tokens) - 1), tokens[1:]], 0)


def logits_in_pieces(model, tokens, ids, cuts):
    """In several calls, of which the last names no positions."""
    state, found = jaxref.init_state(model, 1, 64), []
    for piece, own in zip(np.split(tokens, cuts), [*np.split(ids, cuts)[:-1], None], strict=True):
        out = jaxref.forward(model, state, piece[None], position_ids=own)
        state, found = out.state, [*found, out.logits[0]]
    return np.concatenate(found)

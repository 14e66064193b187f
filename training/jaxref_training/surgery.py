"""Removes the neurons that the others can best replace, and refits the others by least squares.

This is the "optimal brain surgeon" of Hassibi and Stork, a column at a time. Let W be a down projection, H = Σ h hᵀ the
moments of what it reads, and P = H⁻¹. The best replacement for neuron j by the others leaves the squared error
|W[:, j]|² / P[j, j], and changes

    W ← W - W[:, j] P[j] / P[j, j]        P ← P - P[:, j] P[j] / P[j, j]
"""

import numpy as np

DAMPING = 0.01  # of a typical neuron's moment, added to each, so that one which the text never woke is not free


def refit(weight: np.ndarray, moments: np.ndarray, removed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`weight` is [width, neurons], and `moments` [neurons, neurons]. Both are float64.

    Gives `alive`, `up` and `down`: in the columns that are alive, the new weight is W + up @ down.
    """
    width, neurons = weight.shape
    energies = np.diag(moments)
    typical = np.median(energies[energies > 0]) if energies.any() else 1.0
    inverse = np.linalg.inv(moments + DAMPING * typical * np.eye(neurons))

    # The changes to W and P are kept as factors, and only what the next choice reads is brought up to date.
    up, down, pivots = np.zeros((removed, width)), np.zeros((removed, neurons)), np.zeros(removed)
    norms, diagonal, alive = np.square(weight).sum(axis=0), np.diag(inverse).copy(), np.ones(neurons, bool)
    for step in range(removed):
        neuron = np.divide(norms, diagonal, out=np.full(neurons, np.inf), where=alive).argmin()
        column = weight[:, neuron] + down[:step, neuron] @ up[:step]
        row = inverse[neuron] - (pivots[:step] * down[:step, neuron]) @ down[:step]
        change = -row / row[neuron]
        overlaps = column @ weight + (up[:step] @ column) @ down[:step]
        norms += change * (2 * overlaps + change * (column @ column))
        diagonal += change * row
        up[step], down[step], pivots[step], alive[neuron] = column, change, row[neuron], False
    return alive, up.T, down

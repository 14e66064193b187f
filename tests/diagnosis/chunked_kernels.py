"""Recurrences in chunks, with backward passes by hand, which NumPy rounds where a GPU's kernels do."""

from dataclasses import dataclass

import numpy as np


def to_bits(x, bits, whole=np.rint):
    fraction, exponent = np.frexp(x)
    return np.ldexp(whole(np.ldexp(fraction, bits)), exponent - bits)


@dataclass
class Chunked:
    """The delta rule, or without `beta` Mamba-2's scan. Arrays are [batch, time, heads, dim]."""

    precision: str
    size: int = 64

    def store(self, x):
        return to_bits(x, {"bf16": 8, "f16": 11}.get(self.precision, 24))

    def dot(self, *pair):
        left, right = (to_bits(x, 11, np.trunc) if self.precision == "tf32" else self.store(x) for x in pair)
        return to_bits(left @ right, 24)

    def scores(self, reading, writing, running):
        """The decayed scores, and from their gradient those of what reads and what writes."""
        if running.shape[-1] == 1:
            decay, up = np.tril(np.exp(np.minimum(running - running.mT, 0))), 1.0
        else:
            decay, up = np.tri(running.shape[-2]), np.exp(running)
        left, right = reading * up, writing / up
        return self.dot(left, right.mT) * decay, lambda grad: (
            self.dot(grad * decay, right) * up,
            self.dot((grad * decay).mT, left) / up,
        )

    def chunk(self, memory, q, k, v, g, beta=None):
        dot, store, running = self.dot, self.store, to_bits(np.cumsum(g, axis=-2), 24)
        last, new = running[..., -1:, :], v
        since, until, fade = np.exp(running), np.exp(last - running), np.exp(last).mT
        if beta is not None:
            overlap, overlap_back = self.scores(store(beta * k), k, running)
            inverse = store(np.tril(np.linalg.inv(np.eye(k.shape[-2]) + np.tril(overlap, -1))))
            found = store(dot(inverse, beta * k * since))
            new = store(store(dot(inverse, beta * v)) - dot(found, memory))
        attention, attention_back = self.scores(q, k, running)
        after = fade * memory + dot((k * until).mT, new)

        def backward(d_out, d_after):
            dv = store(store(dot(attention.mT, d_out)) + dot(k * until, d_after))
            dq, dk = attention_back(dot(d_out, new.mT))
            dq, dk_after = dq + dot(d_out, memory.mT) * since, dot(new, d_after.mT) * until
            d_memory, dk, d_beta = fade * d_after + dot((q * since).mT, d_out), dk + dk_after, []
            dg = q * dq - k * dk
            dg[..., -1, :] += (k * dk_after).sum(axis=-2) + (fade * store(memory) * store(d_after)).sum(axis=-1)
            if beta is not None:
                d_found, d_memory = -store(dot(dv, memory.mT)), d_memory - dot(found.mT, dv)
                d_inverse = dot(dv, (beta * v).mT) + dot(d_found, (beta * k * since).mT)
                d_read, d_write = overlap_back(-np.tril(dot(inverse.mT, dot(np.tril(d_inverse, -1), inverse.mT)), -1))
                d_read, dv = d_read + dot(inverse.mT, d_found) * since, dot(inverse.mT, dv)
                d_beta = [(d_read * k).sum(axis=-1, keepdims=True) + (dv * v).sum(axis=-1, keepdims=True)]
                dg += k * (beta * d_read - d_write)
                dk, dv = store(dk) + store(beta * d_read + d_write), beta * dv
            dg = dg.sum(axis=-1, keepdims=True) if g.shape[-1] == 1 else dg
            dg = to_bits(np.cumsum(to_bits(dg, 24)[..., ::-1, :], axis=-2)[..., ::-1, :], 24)
            return d_memory, [store(dq), store(dk), store(dv), dg, *map(store, d_beta)]

        return after, store(dot(q * since, memory) + dot(attention, new)), backward

    def __call__(self, operands, out_grad):
        """`operands` are the queries, keys, values, log decays, and perhaps beta."""
        arrays = [x.reshape(*x.shape[:3], -1).swapaxes(1, 2).astype(float) for x in (*operands.values(), out_grad)]
        starts = range(0, out_grad.shape[1], self.size)
        chunks = [[x[:, :, start : start + self.size] for x in arrays] for start in starts]
        memory = d_memory = np.zeros((*arrays[0].shape[:2], arrays[0].shape[-1], out_grad.shape[-1]))
        outs, backwards, grads = [], [], []
        for chunk in chunks:
            memory, out, backward = self.chunk(memory, *chunk[:-1])
            outs.append(out)
            backwards.append(backward)
        for chunk, backward in zip(chunks[::-1], backwards[::-1], strict=True):
            d_memory, own = backward(chunk[-1], d_memory)
            grads.insert(0, own)
        like = {"output": out_grad} | {f"{name}_grad": x for name, x in operands.items()}
        return {
            name: np.concatenate(parts, axis=2).swapaxes(1, 2).reshape(x.shape).astype(x.dtype)
            for (name, x), parts in zip(like.items(), [outs, *zip(*grads, strict=True)], strict=True)
        }

"""`compensate` as plainly as it can be written, in float64."""

import math

import torch

from tests.support import reference

SKETCH_KEYS = 32


def rotation(channels):
    """The matrix of the file format's rotation, for a power of two: fixed signs, then a Hadamard transform."""
    hashes = (torch.arange(1, channels + 1) * 0x9E3779B1).tolist()
    for shift, factor in ((15, 0x85EBCA6B), (13, 0xC2B2AE35)):
        hashes = [((x % 2**32) ^ (x % 2**32) >> shift) * factor for x in hashes]
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < channels:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), matrix)
    return torch.tensor([1 - 2 * (x >> 31 & 1) for x in hashes])[:, None] * matrix / channels**0.5


def estimated_keys(k):
    """The least-squares estimate of k [length, kv_heads, dim] from its sketches. The last few keys have none."""
    whole, matrix = len(k) // SKETCH_KEYS * SKETCH_KEYS, rotation(k.shape[2])
    x = (k[:whole].double() @ matrix).unflatten(0, (-1, SKETCH_KEYS))
    centres = x.mean(1, keepdim=True)
    centres[0] = x[0, 1:].mean(0)
    centres = centres.half().double()  # as they are stored
    rest = x - centres
    scales = 2 / math.pi * rest.square().sum(-1, keepdim=True) / rest.abs().sum(-1, keepdim=True)
    return torch.cat([(centres + scales * rest.sign()).flatten(0, 1) @ matrix.T, k[whole:].double()])


def scores(q, k, **options):
    weights, lse, _ = reference.weights(q, k, **options)
    return weights.log() + lse[..., None]


def floors(q, k, sparse, visible, **options):
    """[heads] for the last query, which reads `visible` [1, lists, n]."""
    estimates, keys = scores(q, estimated_keys(k), **options)[0], torch.arange(len(k))
    listed = reference.seen_keys(1, q.shape[1], len(k), visible=visible)[0]
    retrieved = listed & estimates.isfinite() & (keys >= sparse.sink_tokens) & (keys < len(k) - sparse.local_tokens)
    return estimates.masked_fill(listed, -math.inf).logsumexp(-1) - retrieved.sum(-1).log()


def merits(q, k, sparse, lists, **options):
    """[lists, length] for the last query: each key's largest estimated log-share. Sink and local tokens get NaN."""
    keys = torch.arange(len(k))
    fixed = (keys < sparse.sink_tokens) | (keys >= len(k) - sparse.local_tokens)
    shares = scores(q, k, **options).where(fixed, scores(q, estimated_keys(k), **options))[0].log_softmax(-1)
    return shares.unflatten(0, (lists, -1)).amax(1).masked_fill(fixed, math.nan)

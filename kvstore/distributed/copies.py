"""The saved exact copies of a sequence whose runs of tokens are dealt round the ranks."""

import torch

from ..blocks.geometry import FIRST_TOKENS
from ..blocks.host import HOST
from ..files.copies import COPIES, GAP, gap_tensor
from .runs import Deal
from .shards import Tensors


def join_copies(parts: list[Tensors], deals: list[Deal], length: int, unneeded: range) -> Tensors:
    """The whole sequence's gap spans those of the ranks, and the `unneeded` tokens."""
    held, lacking = [], [unneeded[0], unneeded[-1]] if unneeded else []
    for part, deal in zip(parts, deals, strict=True):
        positions, (start, stop) = deal.positions(0, length, HOST), part[GAP].tolist()
        held.append(torch.cat([positions[:start], positions[stop:]]))
        lacking += positions[[start, stop - 1]].tolist() if start < stop else []
    gap = range(min(*lacking, FIRST_TOKENS), max(lacking) + 1) if lacking else range(0)
    positions, order = torch.cat(held).sort()
    order = order[(positions < gap.start) | (positions >= gap.stop)]
    copies = {name: torch.cat([part[name] for part in parts], 2)[:, :, order] for name in COPIES if name in parts[0]}
    return {GAP: gap_tensor(gap), **copies}


def split_copies(whole: Tensors, deal: Deal, length: int) -> Tensors:
    if GAP not in whole:
        return {}
    start, stop = whole[GAP].tolist()
    own = torch.cat([deal.positions(0, start, HOST), deal.positions(stop, length, HOST) - (stop - start)])
    copies = {name: whole[name][:, :, own] for name in COPIES if name in whole}
    return {GAP: gap_tensor(range(deal.held(start), deal.held(stop))), **copies}

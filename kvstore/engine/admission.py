"""Which waiting requests start, and from where: another request, the prefix cache, or a cache of their own."""

import time
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterable

import torch

from kvstore.engine.checkpoints import checkpoints_due, take_due
from kvstore.engine.identity import Identity
from kvstore.engine.requests import Model, Request
from kvstore.engine.rows import Row, release


class Queue:
    """The waiting requests, in order, and the starts of texts that they want."""

    def __init__(self) -> None:
        self.requests: OrderedDict[int, Request] = OrderedDict()
        self._wanted: Counter[bytes] = Counter()

    def put(self, request: Request, first: bool = False) -> None:
        self.requests[request.number] = request
        self.requests.move_to_end(request.number, last=not first)
        self._wanted.update(request.text.hashes)

    def remove(self, request: Request) -> None:
        if self.requests.pop(request.number, None):
            for name in request.text.hashes:
                if count := self._wanted.pop(name) - 1:
                    self._wanted[name] = count

    def wanted_tokens(self, request: Request) -> int:
        """How much of a request's prompt some waiting one starts with."""
        hashes = request.text.hashes
        return (
            max(bisect_left(hashes, True, key=lambda name: name not in self._wanted) - 1, 0) * request.text.block_size
        )

    def branches(self, request: Request) -> list[int]:
        """The lengths at which other waiting requests branch from this one."""
        counts = [*(self._wanted[name] for name in request.text.hashes), 1]
        return [n * request.text.block_size for n in range(1, len(counts) - 1) if counts[n] > counts[n + 1]]


def best_lender(
    model: Model, identity: Identity, request: Request, others: Iterable[Request]
) -> tuple[Request | None, int]:
    """The request that holds, or is about to hold, most of this one's blocks, and their tokens."""
    if len(request.text.hashes) < 2:
        return None, 0
    shares = [(request.text.shared_blocks(other.text) * request.text.block_size, other) for other in others]
    shares = [(tokens, other) for tokens, other in shares if tokens and other.rows[0].identity in (None, identity)]
    # Whatever a hook hides, keys that were computed after a request came are ones that it could have got alone.
    concurrent = [share for share in shares if (share[1].admitted or 0) >= request.added]
    if len(concurrent) < len(shares) and not model.may_share(identity, request.salt):
        shares = concurrent
    tokens, lender = max(shares, key=lambda share: (share[0], share[1].can_lend(share[0])), default=(0, None))
    return lender, tokens


def first_row(
    model: Model, identity: Identity, request: Request, lender: Request | None, shared: int, branches: list[int]
) -> Row:
    """The longest start for a request. `lender` has its first `shared` tokens, and others wait at `branches`."""
    store, start, prefix_cache = model.runner.store, request.start, None if request.start else model.prefix_cache
    ids, branch = torch.tensor(request.sample.tokens[: request.prompt_length], device="cpu"), 0
    if prefix_cache and (key := model.prefix_key(identity, request.salt)):
        most = max(min(request.scores_from, request.prompt_end) - 1, 0)
        row, branch = prefix_cache.resume(
            store, key, ids[: request.prompt_end], torch.zeros_like(ids[: request.prompt_end]), most
        )
        row.identity = identity
    elif start and start.store.pools is store.pools and start.identity and not start.identity.difference(identity):
        row = start.fork(store=store)
    else:
        row = Row.empty(store)
    if lender and (lent := lender.can_lend(shared)) > row.length:
        release(store.pools, [row])
        row = lender.rows[0].fork(lent)
        row.forget_importance()
    due = checkpoints_due(store.pools, model.options.sparse, request.prompt_end, branch) if prefix_cache else {}
    due |= dict.fromkeys([shared, *branches] if store.pools.needs_checkpoints else (), True)
    row.due = {length: is_branch for length, is_branch in due.items() if length >= max(row.length, 1)}
    take_due(row)
    if request.admitted is None:
        request.admitted, request.cached_tokens = time.perf_counter(), row.length
        if prefix_cache:
            prefix_cache.count(row.length, request.prompt_length)
    return row

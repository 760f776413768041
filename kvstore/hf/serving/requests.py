"""A scheduler's requests, and which of them holds a prefix that another one starts with."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass, field

import torch

from kvstore.hf.serving.decoding import Decoder
from kvstore.hf.storage.store import Row


@dataclass(eq=False)
class Request:
    number: int
    decoder: Decoder
    prefixes: list[bytes]  # a digest of the prompt up to the end of each block that it may share
    added: float = field(default_factory=time.perf_counter)
    rows: list[Row] = field(default_factory=list)  # none while waiting, one in the prompt, then one per beam
    logits: torch.Tensor | None = None  # [rows, vocabulary], between a pass and the choice of a token
    report: torch.Tensor | None = None  # between that choice and reading it from the device

    @property
    def done(self) -> int:
        """Tokens that the cache holds."""
        return self.rows[0].length if self.rows else 0

    @property
    def length(self) -> int:
        """Tokens in the prompt and in the answer so far."""
        return len(self.decoder.tokens[0])


def prefixes_of(prompt: torch.Tensor, block_size: int) -> list[bytes]:
    digest, prefixes = hashlib.sha256(), []
    for block in prompt[: len(prompt) // block_size * block_size].view(-1, block_size).numpy():
        digest.update(block.tobytes())
        prefixes.append(digest.digest())
    return prefixes


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[bytes, dict[Request, None]] = {}  # the oldest first
        self._wanted: Counter[bytes] = Counter()  # by waiting requests

    def want(self, request: Request, count: int = 1) -> None:
        """Note that a request has begun to wait, or with -1 that it no longer does."""
        for prefix in request.prefixes:
            self._wanted[prefix] += count
            if not self._wanted[prefix]:
                del self._wanted[prefix]

    def hold(self, request: Request) -> None:
        for prefix in request.prefixes:
            self._holders.setdefault(prefix, {})[request] = None

    def forget(self, request: Request) -> None:
        for prefix in request.prefixes:
            self._holders.get(prefix, {}).pop(request, None)
            if not self._holders.get(prefix, True):
                del self._holders[prefix]

    def best_holder(self, request: Request) -> tuple[Request | None, int]:
        """The request that holds, or is about to hold, most of this one's blocks, and their number."""
        for blocks in range(len(request.prefixes), 0, -1):
            if holders := self._holders.get(request.prefixes[blocks - 1]):
                return next(iter(holders)), blocks
        return None, 0

    def blocks_to_keep(self, request: Request) -> int:
        """How many of a finished request's blocks a waiting one will share, unless an older request holds them too."""
        blocks = next(
            (n for n, prefix in enumerate(request.prefixes) if prefix not in self._wanted), len(request.prefixes)
        )
        return blocks if blocks and next(iter(self._holders[request.prefixes[blocks - 1]])) is request else 0

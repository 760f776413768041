"""A scheduler's requests, and which of them holds a prefix that another one starts with."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kvstore.hf.serving.decoding import Decoder
from kvstore.hf.storage.store import Checkpoint, Row


class Start(NamedTuple):
    """What a request takes from the cache that came with it."""

    checkpoint: Checkpoint | None = None
    length: int = 0

    @property
    def origin(self) -> bytes:
        """Names its keys. They may be taken on trust, or be a sparse answer's, so equal ids do not make them equal."""
        return b"".join(frozen.blocks.tobytes() for frozen in self.checkpoint.frozen) if self.checkpoint else b""


@dataclass(eq=False)
class Request:
    number: int
    decoder: Decoder
    prefixes: list[bytes]  # a digest of the prompt up to the end of each block that it may share
    start: Start | None = None  # None unless it brought a cache
    marks: dict[int, bool] = field(default_factory=dict)  # see `marks_for`
    was_admitted: bool = False
    added: float = field(default_factory=time.perf_counter)
    rows: list[Row] = field(default_factory=list)  # none while waiting, one in the prompt, then one per beam
    logits: torch.Tensor | None = None  # [rows, vocabulary], between a pass and the choice of a token
    report: torch.Tensor | None = None  # between that choice and reading it from the device

    @property
    def done(self) -> int:
        """Tokens that the cache holds."""
        return self.rows[0].length if self.rows else 0

    @property
    def prompt(self) -> list[int]:
        return self.decoder.tokens[0][: self.decoder.prompt_length]

    def can_lend(self, tokens: int) -> int:
        """How many of its first `tokens` another request can go on from, now or once it has read them."""
        return tokens if tokens >= self.done else self.rows[0].latest_start(tokens)

    @property
    def length(self) -> int:
        """Tokens in the prompt and in the answer so far."""
        return len(self.decoder.tokens[0])


def prefixes_of(prompt: torch.Tensor, block_size: int, origin: bytes) -> list[bytes]:
    digest, prefixes = hashlib.sha256(origin), []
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

    def best_holder(self, request: Request, block_size: int) -> tuple[Request | None, int]:
        """The request that holds, or is about to hold, most of this one's blocks, and their tokens."""
        for blocks in range(len(request.prefixes), 0, -1):
            if holders := self._holders.get(request.prefixes[blocks - 1]):
                # The youngest has a checkpoint there, if it had to read what it shares with the oldest.
                both, tokens = (next(iter(holders)), next(reversed(holders))), blocks * block_size
                return max(both, key=lambda holder: holder.can_lend(tokens)), tokens
        return None, 0

    def partings(self, request: Request) -> list[int]:
        """The numbers of a waiting request's blocks after which other waiting ones part from it."""
        counts = [*(self._wanted[prefix] for prefix in request.prefixes), 1]
        return [blocks for blocks in range(1, len(counts)) if counts[blocks - 1] > counts[blocks]]

    def blocks_to_keep(self, request: Request) -> int:
        """How many of a finished request's blocks a waiting one will share, unless an older request holds them too."""
        blocks = next(
            (n for n, prefix in enumerate(request.prefixes) if prefix not in self._wanted), len(request.prefixes)
        )
        return blocks if blocks and next(iter(self._holders[request.prefixes[blocks - 1]])) is request else 0

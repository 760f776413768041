"""One pass of a scheduler: which tokens it reads, and what its requests then choose."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from kvstore.engine.batch import Arrays, Batch
from kvstore.engine.beams import Search
from kvstore.engine.identity import Identity
from kvstore.engine.requests import Model, Request, Work
from kvstore.engine.rows import Row
from kvstore.engine.sampler import NO_TOKEN, Sampler
from kvstore.engine.tokens import score_tokens
from kvstore.gpu.prompts import FEWEST_QUERIES
from kvstore.interrupts import uninterrupted
from kvstore.retrieval.prefill import cut_at

_ROWS_STEP = 8  # a static step has 1, 2, 4 or a multiple of this many rows, so that few graphs serve all


@uninterrupted
def next_work(model: Model, running: Iterable[Request], chunk_tokens: int, shortest_first: bool) -> Work:
    """Every decode, and then chunks of `chunk_tokens` in all, by the kernel that suits them."""
    work, reading, chunks, budget = [], [], [], chunk_tokens
    for request in running:
        if request.search is None and len(request.sample.tokens) - request.rows[0].length == 1:
            work.append((request, 1))
        else:
            reading.append(request)
    by_length = sorted(reading, key=lambda own: own.unread)
    quick = [own for own in by_length[:1] if 2 * own.unread <= chunk_tokens]  # leaves the oldest half of its turn
    for request in by_length if shortest_first else dict.fromkeys(quick + reading):
        row, done = request.rows[0], request.done
        if done >= request.prompt_length:
            request.rows += [row.fork() for _ in request.texts[len(request.rows) :]]
        # A pass never spans the end of the prompt, where sparse attention begins and beams part.
        ends = [request.prompt_end, request.prompt_length, done + request.unread]
        ends += row.due if row.store.pools.states else ()  # states are known only where a pass ends
        if (count := min(end - done for end in ends if end > done)) > 1:
            room = -(-budget // len(request.rows))
            if 0 < room < count and done < request.prompt_end:
                whole = cut_at(model.options.sparse, done, room)
                room = whole if whole <= room or budget == chunk_tokens else 0
            count = min(count, room)
            budget = max(budget - count * len(request.rows), 0)
        chunks += [(request, count)] * bool(count)
    return work + sorted(chunks, key=lambda own: (own[1] > 1, own[1] >= FEWEST_QUERIES, own[0].search is not None))


def packed(
    model: Model,
    identity: Identity,
    rows: list[Row],
    ids: list[list[int]],
    ends: list[int],
    wanted: list[int],
    arrays: Arrays,
) -> Batch:
    """`wanted` are the tokens whose logits are, counted over all rows."""
    counts, lengths = np.array(list(map(len, ids))), np.array([row.length for row in rows])
    tokens, static_rows = np.array([token for own in ids for token in own]), 0
    positions = np.arange(len(tokens)) + (lengths - counts.cumsum() + counts).repeat(counts)
    decodes = len(tokens) == len(rows) and bool((lengths >= ends).all()) and wanted == list(range(len(rows)))
    if decodes and model.has_graphs():
        static_rows = len(rows) + -len(rows) % min(1 << (len(rows) - 1).bit_length(), _ROWS_STEP)
        tokens, positions = (np.pad(values, (0, static_rows - len(rows))) for values in (tokens, positions))
    shape = static_rows or (len(rows) if decodes or rows[0].store.pools.states else 1), -1
    inputs = {"input_ids": tokens.reshape(shape), "position_ids": positions.reshape(shape)}
    inputs |= {} if decodes else {"wanted": np.array(wanted, np.int64)}
    graphed = bool(static_rows)
    return Batch(rows, ids, ends, model.options, identity, True, graphed, static_rows, inputs=inputs, sampling=arrays)


class Choices(NamedTuple):
    """What a pass has read back from the device."""

    tokens: list[int]  # of the requests that sample
    ended: list[int]  # by their own criteria
    scores: list[list[float]]  # of those tokens, if any wants them, and then of prompts' tokens
    searches: dict[Request, Search]
    errors: dict[Request, Exception]


class Pass:
    """Logits are wanted for the requests that sample, then for the beams, then for the prompts' tokens to score."""

    def __init__(self, model: Model, identity: Identity, work: Work, sampler: Sampler) -> None:
        self.work, self.sampler = work, sampler
        self.sampling: list[Request] = []
        self.searching: list[tuple[Request, Search]] = []
        self.scoring: list[tuple[Request, range]] = []  # with the positions of those tokens
        rows, ids, ends, sampled, searched, scored, stop = [], [], [], [], list[int](), [], 0
        for request, count in work:
            done, search, text = request.rows[0].length, request.search, request.sample.tokens
            rows += request.rows
            for text in search.tokens[: len(request.rows)] if search else (text,):  # noqa: B020
                ids.append(text[done : done + count].tolist())
                ends.append(request.prompt_end)
                stop += count
            if request.scores_from < request.prompt_length:
                tokens = range(max(request.scores_from, done + 1), min(request.prompt_length, done + count + 1))
                self.scoring.append((request, tokens))
                scored += [stop - count + token - 1 - done for token in tokens]
            if not done + count == len(text) < request.sample.sampling.max_length:
                continue
            if search:
                self.searching.append((request, search))
                searched += range(stop - count * (len(request.rows) - 1) - 1, stop, count)
            else:
                self.sampling.append(request)
                sampled.append(stop - 1)
        self.samples = [request.sample for request in self.sampling]
        arrays = sampler.prepare(self.samples) if self.samples else {}
        if targets := [request.sample.tokens[token] for request, tokens in self.scoring for token in tokens]:
            arrays["targets"] = np.array(targets, np.int64)
        tops = {sample.sampling.top_logprobs for sample in self.samples} - {None}
        self.scores_samples, tops = bool(tops), tops | {own.sample.sampling.top_logprobs for own, _ in self.scoring}
        self.top = max([top or 0 for top in tops], default=0)
        self.batch = packed(model, identity, rows, ids, ends, sampled + searched + scored, arrays)

    def choose(self, logits: torch.Tensor, tensors: Mapping[Hashable, torch.Tensor]) -> Choices:
        """Take float32 `logits` [wanted, vocabulary]. Only beams wait for the device more than once."""
        count, errors, searches, report = len(self.samples), {}, {}, []
        tensors = {name: tensors[name].to(logits.device) for name in self.batch.sampling}  # from beside the pools
        if self.samples:
            raw = logits[:count].log_softmax(1) if self.scores_samples else None
            tokens, ended, failed = self.sampler.choose(self.samples, logits[:count], tensors)
            errors, report = {self.sampling[row]: error for row, error in failed.items()}, [tokens, ended]
            report += [] if raw is None else [score_tokens(raw, tokens.clamp(min=0), self.top)]
        stop = count
        for request, search in self.searching:
            own, stop = logits[stop : stop + len(request.rows)], stop + len(request.rows)
            try:
                searches[request] = search.after(own, request.is_late())
            except Exception as error:
                errors[request] = error
        if "targets" in tensors:
            report.append(score_tokens(logits[stop:].log_softmax(1), tensors["targets"], self.top))
        numbers = torch.cat([part.flatten().double() for part in report]).cpu().numpy() if report else np.zeros(0)
        chosen, ended_by = numbers[: 2 * count].astype(np.int64).reshape(2, count)
        for row in np.flatnonzero(chosen == NO_TOKEN).tolist():
            errors.setdefault(self.sampling[row], RuntimeError("its scores hold NaN or infinity, or allow no token"))
        scores = numbers[2 * count :].reshape(-1, 1 + 2 * self.top).tolist()
        return Choices(chosen.tolist(), ended_by.tolist(), scores, searches, errors)

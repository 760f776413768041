"""Random histories of cache operations against a model that keeps each sequence as a plain list of tokens."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule, run_state_machine_as_test

import kvstore
from tests.support.accuracy import assert_same
from tests.support.batch import Batch

BLOCK_SIZE = 32
POOL_BLOCKS = 48
COUNTS = st.sampled_from([1, 1, 2, 31, 32, 33, 70, 260])
SHARES = st.floats(0, 1)


def sparse(selector):
    return kvstore.Sparse(96, sink_tokens=4, local_tokens=20, selector=selector, dense_layers=0)


class History(RuleBasedStateMachine):
    """Whatever happened to a sequence, it must behave as a fresh cache that was given its tokens at once."""

    seqs = Bundle("seqs")

    def __init__(self, backend, options):
        super().__init__()
        torch.manual_seed(0)
        self.can_overwrite = options["kv_dtype"] != "rot4" and options.get("sparse") != sparse("sketch")
        self.batch = Batch(backend, head_dim=40, layers=2, max_tokens=POOL_BLOCKS * BLOCK_SIZE, **options)
        self.fresh = Batch(backend, head_dim=40, **options)
        self.cache = self.batch.cache
        self.tokens = {}

    def compare(self, seq):
        twin = self.fresh.add(*self.tokens[seq])
        for layer in range(2):
            assert_same(self.cache.get(layer, seq), self.fresh.cache.get(0, twin))
        q = self.batch.queries(1)
        assert_same(self.batch.attend(seq, q), self.fresh.attend(twin, q))
        self.fresh.cache.free(twin)

    def prefix(self, seq, share):
        return [x[: round(share * len(x))] for x in self.tokens[seq]]

    @rule(target=seqs)
    def new_sequence(self):
        seq = self.cache.new_sequence()
        self.tokens[seq] = self.batch.tokens(0)
        return seq

    @rule(counts=st.dictionaries(seqs, COUNTS, min_size=1, max_size=3))
    def extend(self, counts):
        before = self.cache.stats()
        try:
            step = self.cache.extend(list(counts), list(counts.values()))
        except kvstore.CacheFullError:
            assert self.cache.stats() == before
            assert before.free_blocks < sum(count // BLOCK_SIZE + 2 for count in counts.values())
            return
        new = self.batch.tokens(sum(counts.values()))
        for layer in range(2):
            self.cache.update(layer, step, *new)
        for seq, *own in zip(counts, *(x.split(list(counts.values())) for x in new), strict=True):
            self.tokens[seq] = [torch.cat(pair) for pair in zip(self.tokens[seq], own, strict=True)]

    @rule(target=seqs, seq=seqs, share=SHARES)
    def fork(self, seq, share):
        tokens = self.prefix(seq, share)
        child = self.cache.fork(seq, len(tokens[0]))
        self.tokens[child] = tokens
        return child

    @rule(seq=seqs, share=SHARES)
    def truncate(self, seq, share):
        self.tokens[seq] = self.prefix(seq, share)
        self.cache.truncate(seq, len(self.tokens[seq][0]))

    @rule(seq=seqs, share=SHARES, count=COUNTS)
    def overwrite(self, seq, share, count):
        start = len(self.prefix(seq, share)[0])
        count = min(count, self.cache.length(seq) - start)
        # Centred formats keep their old centres through an overwrite, so a fresh cache is no model of them.
        if not self.can_overwrite or self.cache.stats().free_blocks < count // BLOCK_SIZE + 2:
            return
        new = self.batch.tokens(count)
        for layer in range(2):
            self.cache.overwrite(layer, seq, start, *new)
        pairs = zip(self.tokens[seq], new, strict=True)
        self.tokens[seq] = [torch.cat([old[:start], x, old[start + count :]]) for old, x in pairs]

    @rule(seq=consumes(seqs))
    def free(self, seq):
        self.compare(seq)
        self.cache.free(seq)
        del self.tokens[seq]

    @rule(seq=seqs)
    def read(self, seq):
        self.compare(seq)

    @invariant()
    def lengths_and_blocks_add_up(self):
        lengths = [len(k) for k, _ in self.tokens.values()]
        assert [self.cache.length(seq) for seq in self.tokens] == lengths
        stats, blocks = self.cache.stats(), [-(-length // BLOCK_SIZE) for length in lengths]
        assert (stats.sequences, stats.used_blocks + stats.free_blocks) == (len(lengths), POOL_BLOCKS)
        assert max(blocks, default=0) <= stats.used_blocks <= sum(blocks)

    def teardown(self):
        for seq in list(self.tokens):
            self.free(seq)
        assert self.cache.stats().used_blocks == 0


def run_histories(backend, histories, steps, **options):
    run_state_machine_as_test(
        lambda: History(backend, options), settings=settings(max_examples=histories, stateful_step_count=steps)
    )


@pytest.mark.parametrize(
    ("kv_dtype", "selector"),
    [("f16", "minmax"), (("q8_0", "q4_1"), "sketch"), ("q5_0", "strided"), ("rot4", "sketch"), ("rot4", "mean")],
)
def test_any_history_equals_a_fresh_cache(backend, kv_dtype, selector):
    run_histories(backend, 8, 50, kv_dtype=kv_dtype, sparse=sparse(selector))


@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_thousands_of_calls_lose_no_token_and_leak_no_block(default_backend, kv_dtype):
    run_histories(default_backend, 30, 200, kv_dtype=kv_dtype)

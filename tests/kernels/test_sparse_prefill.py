"""`Sparse(prefill_mass=)`: which tiles a prompt reads, and that it attends to exactly those."""

import dataclasses

import pytest
import torch

import kvstore
from tests.support.accuracy import FORMATS, assert_attention, assert_same
from tests.support.batch import Batch
from tests.support.prefill_rule import TILE, clustered, skipped_tiles
from tests.support.random_options import rope_tables
from tests.support.retrieval import reading

SPARSE = kvstore.Sparse(1.0, dense_layers=0, prefill_mass=0.9)
LENGTH = 24 * TILE

pytestmark = pytest.mark.usefixtures("cpu_only")  # a GPU reads prompts densely


def prompt(backend, kv_dtype="f32", length=LENGTH, sparse=SPARSE, **shape):
    """A batch of one sequence, and all its queries."""
    batch = Batch(backend, kv_dtype=kv_dtype, sparse=sparse, **{"head_dim": 32, **shape})
    q, k = clustered(length, batch.heads, batch.kv_heads, batch.head_dim)
    batch.add(k, v := batch.tokens(length)[1])
    batch.given = [(k, k[..., : batch.v_head_dim] if v is None else v)]
    return batch, q.to(batch.queries(1).dtype)


def selected(batch, q, **options):
    return batch.cache.select(0, batch.cache.view(batch.seqs[:1], [len(q)]), q, **options)


def unread_tiles(keys, end):
    """For each list of one query's `keys`, the whole tiles before `end` of which it has none."""
    return [sorted(set(range(end // TILE)) - set((own[own >= 0] // TILE).tolist())) for own in keys]


def check_result(batch, q, **options):
    """Assert the result over the selected keys, and return those."""
    keys = selected(batch, q, **options)
    out, lse = batch.attend(batch.seqs[0], q, **options)
    assert_attention(
        out,
        lse,
        q,
        batch.stored(),
        [len(q)],
        batch.kv_dtype,
        given=getattr(batch, "given", None),
        visible=keys,
        **options,
    )
    return keys


def choices(batch, q, sparse=SPARSE, precise=False, **options):
    """(what was skipped, what the rule skips) for each KV head of the last three tiles of queries."""
    (k, _), keys = batch.stored()[0], selected(batch, q[-3 * TILE :], precise=precise, **options)
    pairs = []
    for back in (0, TILE, 2 * TILE):
        end = len(k) - back
        hidden = set(range(max(end - options.get("window", end), 0) // TILE))
        found = [sorted(set(tiles) - hidden) for tiles in unread_tiles(keys[-1 - back], end)]
        pairs += zip(found, skipped_tiles(q[end - TILE : end], k[:end], sparse, **options), strict=True)
    assert sum(len(expected) for _, expected in pairs) > len(pairs), "the case must have tiles to skip"
    return pairs


@pytest.mark.parametrize("kv_dtype", [*FORMATS, ("q8_0", "rot4")], ids=str)
@pytest.mark.emulated
def test_the_result_is_attention_over_the_chosen_tiles(backend, kv_dtype):
    batch, q = prompt(backend, kv_dtype, LENGTH + 10)
    keys = check_result(batch, q[-(2 * TILE + 30) :])
    counts, dense = (keys >= 0).sum(2), torch.arange(LENGTH + 10)[-len(keys) :, None] + 1
    assert (counts[20:-10] < dense[20:-10]).all()
    assert (counts[:20] == dense[:20]).all() and (counts[-10:] == dense[-10:]).all(), "parts of tiles are dense"


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8_0", "rot4"])
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 2},
        {"heads": 7, "kv_heads": 1, "head_dim": 40},
        {"heads": 20, "kv_heads": 1, "head_dim": 96, "v_head_dim": 64, "v_from_k": True},
        {"head_dim": 128, "block_size": 256},
    ],
    ids=["no group", "group of 7", "latent", "large blocks"],
)
def test_any_shape_in_bf16(backend, kv_dtype, shape):
    batch, q = prompt(backend, kv_dtype, **shape)
    assert (check_result(batch, q[-TILE:].bfloat16())[-1] < 0).any()
    assert all(found == expected for found, expected in choices(batch, q.float(), precise=True))


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.emulated
def test_the_choice_is_the_rules(backend, kv_dtype):
    batch, q = prompt(backend, kv_dtype)
    assert all(found == expected for found, expected in choices(batch, q, precise=True))
    # Products of 16 bits may swap two tiles that weigh nearly the same.
    assert sum(len(set(found) ^ set(expected)) for found, expected in choices(batch, q.bfloat16())) <= 2


@pytest.mark.parametrize(
    "fields",
    [{"prefill_mass": 0.5}, {"prefill_mass": 0.99}, {"sink_tokens": 0}, {"sink_tokens": 130, "local_tokens": 600}],
)
def test_the_settings_enter_the_rule(backend, fields):
    sparse = dataclasses.replace(SPARSE, **fields)
    batch, q = prompt(backend, length=4 * LENGTH, sparse=sparse)  # more tiles than one product estimates
    assert all(found == expected for found, expected in choices(batch, q, sparse))


@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "window"])
def test_options_enter_the_rule_and_the_result(backend, name):
    options = {name: {"softcap": 4.0, "alibi_slopes": torch.tensor([0.001, 0.002, 0.004, 0.01]), "window": 1200}[name]}
    batch, q = prompt(backend)
    assert all(found == expected for found, expected in choices(batch, q, **options))
    check_result(batch, q[-TILE:], **options)


def test_a_tile_that_a_mask_touches_is_read_and_a_hidden_one_takes_no_share(backend):
    batch, q = prompt(backend)
    q, (seq,) = q[-TILE:], batch.seqs
    light = unread_tiles(selected(batch, q)[-1], LENGTH)[0][0]
    loud = next(tile for tile in range(1, 10) if tile != light)
    batch.cache.overwrite(0, seq, loud * TILE, 9 * q[:, ::2], torch.zeros(TILE, 2, 32))
    mask = torch.ones(LENGTH, dtype=torch.bool)
    mask[loud * TILE : (loud + 1) * TILE] = mask[light * TILE + 5] = False
    assert light not in unread_tiles(check_result(batch, q, mask=mask)[-1], LENGTH)[0]
    assert batch.cache.recall(0, batch.cache.view([seq], [TILE]), q, mask=mask).mean() > 0.85


def test_a_windowed_cache_skips_tiles_after_its_released_blocks(backend):
    batch = Batch(backend, [0], head_dim=32, sparse=SPARSE, window=1200, sink_tokens=4)
    q, k = clustered(3 * LENGTH, 4, 2, 32)
    for part in k.split(LENGTH // 2):
        step = batch.append(batch.seqs[0], part, part)
    assert step.released_blocks > 0
    q = q[-TILE:]
    keys, (out, lse) = selected(batch, q), batch.attend(batch.seqs[0], q)
    assert_attention(out, lse, q, [(k, k)], [TILE], "f32", visible=keys, window=1200, sink_tokens=4)
    assert ((keys >= 0).sum(2) < 1200).all() and (keys[..., :4] == torch.arange(4)).all()


def test_a_key_that_is_not_finite_is_never_skipped(backend):
    batch, q = prompt(backend)
    light = unread_tiles(selected(batch, q[-TILE:])[-1], LENGTH)[0][0]
    batch.cache.overwrite(0, batch.seqs[0], light * TILE, torch.full((1, 2, 32), torch.nan), torch.zeros(1, 2, 32))
    assert batch.attend(batch.seqs[0], q[-TILE:])[0].isnan().all()


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q4_0", "rot4"])
@pytest.mark.native
def test_threads_aligned_chunks_and_neighbours_change_no_bit(backend, kv_dtype, restore_threads):
    length, sparse = 70 * TILE + 9, dataclasses.replace(SPARSE, budget=400, dense_layers=1)
    q, k = clustered(length, 7, 1, 32)
    q, results = q.bfloat16(), []
    for threads, chunk in ((1, length), (3, 11 * TILE), (2, 34 * TILE)):
        torch.set_num_threads(threads)
        batch = Batch(backend, [0, 700], kv_dtype, heads=7, kv_heads=1, head_dim=32, layers=2, sparse=sparse)
        parts = []
        for queries, keys in zip(q.split(chunk), k.split(chunk), strict=True):
            batch.append(batch.seqs[0], keys, keys)
            beside = threads - 1  # queries of a sequence that decodes sparsely
            step = batch.cache.view(batch.seqs[::-1], [beside, len(keys)], decode=[True, False])
            outs = [batch.cache.attend(layer, step, torch.cat([q[:beside], queries])) for layer in (0, 1)]
            parts.append(torch.stack(outs, 1)[beside:])
        results.append(torch.cat(parts))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])
    assert not torch.equal(results[0][:, 0], results[0][:, 1]), "the first layer is dense and the second is not"


def test_a_step_can_mix_sparse_prompts_with_sparse_decoding(backend):
    batch, q = prompt(backend, sparse=dataclasses.replace(SPARSE, budget=400))
    batch.add(*batch.tokens(900))
    q, counts = torch.cat([q[-100:], batch.queries(1)]), [100, 1]
    step = batch.cache.view(batch.seqs, counts)
    keys = (read := reading(batch.cache, 0, step, q))["visible"]
    out, lse = batch.cache.attend(0, step, q, return_lse=True)
    assert_attention(out, lse, q, batch.stored(), counts, "f32", **read)
    assert (keys[-1] >= 0).sum(1).tolist() == [400, 400] and (keys[99] < 0).any()
    assert batch.cache.read_counts() == (round((keys >= 0).sum().item() / 2), sum(range(LENGTH - 99, LENGTH + 1)) + 900)


@pytest.mark.parametrize("granularity", ["layer", "kv_head", "q_head"])
def test_recall_is_the_share_of_the_mass_on_the_chosen_tiles(backend, granularity):
    batch, q = prompt(backend, sparse=dataclasses.replace(SPARSE, granularity=granularity))
    q, step = q[-TILE:], batch.cache.view(batch.seqs, [TILE])
    recall = batch.cache.recall(0, step, q)
    torch.testing.assert_close(recall, batch.cache.recall(0, step, q, visible=selected(batch, q)))
    assert 0.85 < recall.mean() < 0.99 and batch.cache.read_counts() == (0, 0)


def test_what_turns_it_off_and_on(backend):
    batch, q = prompt(backend)
    q, (seq,) = q[-TILE:], batch.seqs
    for sparse in (False, dataclasses.replace(SPARSE, prefill_mass=1.0), dataclasses.replace(SPARSE, dense_layers=1)):
        assert_attention(*batch.attend(seq, q, sparse=sparse), q, batch.stored(), [TILE], "f32")
    decoding = batch.cache.attend(0, batch.cache.view([seq], [TILE], decode=[True]), q, return_lse=True)
    assert_attention(*decoding, q, batch.stored(), [TILE], "f32")
    other = Batch(backend, head_dim=32, sparse=kvstore.Sparse())
    assert_same(other.attend(other.add(*batch.stored()[0]), q, sparse=SPARSE), batch.attend(seq, q))
    with pytest.raises(ValueError, match="rope cannot be combined"):
        batch.attend(seq, q, rope=kvstore.Rope(*rope_tables(LENGTH, 16)))

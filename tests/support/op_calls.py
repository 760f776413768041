"""A valid call of every operator, with as many of its arguments in use as can be combined."""

import torch

import kvstore
from tests.support.random_options import rope_tables

ops = torch.ops.kvstore
OPERATORS = ("update", "get", "attend", "select", "merge", "_prefill", "_retrieve", "_mass", "_anchors", "_summarize")
OPERATORS += ("_count", "_choose")
EVERYWHERE = tuple(name for name in OPERATORS if name != "_prefill")  # that one has no CUDA kernel
FUSED = "_decode"  # two of those in one call: it may write before its second half refuses an argument
CPU_ONLY = "_linear"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def valid_calls(kv_dtype, selector):
    """Operator name -> keyword arguments, over two sequences of 150 and 40 tokens in a pool of 10 blocks."""
    sparse = kvstore.Sparse(selector=selector, dense_layers=0)
    cache = kvstore.KVCache(
        1, 2, 40, kv_dtype=kv_dtype, max_tokens=320, sparse=sparse, device=torch.get_default_device()
    )
    k_pool, v_pool, summaries = (x.clone() for x in cache.storage(0))
    keys = {"k_pool": k_pool, "block_table": ints([7, 2, 9, 0, 4], [3, 5, 1, 6, 8]), "cache_seqlens": ints(150, 40)}
    keys.update(k_format=kv_dtype, released_blocks=ints(0, 0))
    values, summary = {"v_pool": v_pool, "v_format": kv_dtype}, {"summaries": summaries, "selector": selector}
    update = {"k": torch.randn(190, 2, 40), "v": torch.randn(190, 2, 40), "cu_seqlens_q": ints(0, 150, 190)}
    copies = {name: torch.zeros(7, 32, 2, 40, dtype=torch.float16) for name in ("exact_k_pool", "exact_v_pool")}
    copies.update(exact_table=ints([0, 1, 2, 3, 4], [6, 5, 0, 0, 0]), exact_bounds=ints([4, 0, 0], [4, 9, 0]))
    update.update(**keys, **values, **summary, **copies)
    ops.update(**update)

    queries = dict(
        q=torch.randn(21, 4, 40), cu_seqlens_q=ints(0, 1, 21), **keys, window=140, sink_tokens=2, softcap=5.0
    )
    queries.update(mask=torch.rand(21, 4, 150) < 0.9, tree_mask=torch.ones(21, 20, dtype=torch.bool).tril())
    queries.update(alibi_slopes=torch.rand(2, 4), relative_buckets=ints(0, 2, 1), relative_table=torch.randn(3, 4))
    queries.update(relative_keys=torch.randn(5, 1, 40), q_positions=ints(*range(21)))
    queries.update(k_positions=torch.randint(150, (2, 150), dtype=torch.int32))
    rope = dict(zip(("rope_cos", "rope_sin"), rope_tables(150, 16), strict=True))
    attend = dict(**values, v_head_dim=40, relative_values=torch.randn(5, 4, 40), sink_logits=torch.randn(4))
    attend.update(visible=ints(3, -1, 20, 9).expand(21, 2, 4).clone(), use_visible=ints(1, 0))
    attend.update(copies, exact_tokens=ints(7))
    select = {
        "lists": 2,
        "budget": 80,
        "width": 80,
        "keep_sink": 2,
        "keep_local": 8,
        "preselect": 1,
        "importance": torch.rand(2, 150, 2),
    }
    select.update(modes=ints(1, *[2] * 19, 0), reused=ints(3, 9, -1).expand(21, 2, 3).clone())
    fresh = {"compensate": selector == "sketch", "modes": ints(*[1] * 20, 0), "reused": None}
    tiles = dict(q=torch.randn(100, 4, 40), cu_seqlens_q=ints(0, 90, 100), **keys, softcap=5.0)
    rule = {"prefill_ends": ints(150, 0), "prefill_mass": 0.5, "keep_sink": 0, "keep_local": 0, "width": 2}
    one_sequence = keys | {"block_table": keys["block_table"][:1], "cache_seqlens": ints(150), "released_blocks": None}
    return {
        "update": update,
        "get": dict(**keys, **values, sequence=0, start=30, stop=100, head_dim=40, v_head_dim=40),
        "attend": {**queries, **rope, **attend, "floors": torch.randn(21, 4), "floored_keys": ints(*[[5, 15]] * 21)},
        "_choose": {**queries, **summary, **select, **fresh},
        "select": {**queries, **summary, **select},
        "_prefill": {**tiles, **attend, "visible": None, "use_visible": None, **rule},
        "_retrieve": {**queries, **summary, **select, **{name: x for name, x in attend.items() if name != "visible"}},
        "_count": {"counts": doubles(5, 7, 0), "chosen": ints([[3, 9, -1], [0, 1, 2]]), "dense_keys": doubles(10)},
        "merge": {"outs": torch.randn(3, 5, 40), "lses": torch.randn(3, 5)},
        "_mass": dict(queries, **rope, lse=torch.full((21, 4), 5.0), mass=torch.zeros(2, 4, 150)),
        "_summarize": dict(**keys, **summary, anchors=4, head_dim=40),
        "_anchors": dict(**one_sequence, **summary, anchors=4, head_dim=40, importance=torch.rand(1, 150, 2)),
    }

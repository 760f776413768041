"""What the options of `attend`, the drop-in and retrieval cost."""

from functools import partial

import torch

import kvstore
from benchmarks import limit
from benchmarks.asserted import Asserted
from benchmarks.dense import DECODE
from benchmarks.limit import ARITHMETIC, READ
from benchmarks.suite import Suite
from kvstore.bench.timing import Case
from kvstore.bench.workload import Filled, Shape, arithmetic, copies_beyond_l3, joined

LONG = Shape(131_072)
SHORT = Shape(1024)
LATENT = Shape(8192, heads=128, kv_heads=1, head_dim=576)
LATENT_VALUES = 512
FLASH_PAGE = 256


def _drop_in(filled: Filled, paged: bool) -> Case:
    """On ordinary tensors in flash-attn's layout, as an engine would have them."""
    q, (k, v), table = filled.q[None], (x[None] for x in joined(filled.shape.chunks())), None
    if paged:
        k, v = (x[0].unflatten(0, (-1, FLASH_PAGE)) for x in (k, v))
        table = torch.arange(len(k), dtype=torch.int32)[None]
    lengths = torch.tensor([filled.shape.length], dtype=torch.int32)
    call = partial(kvstore.flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, block_table=table, causal=True)
    return Case([call], filled.shape.error(call()[0]))


def options(suite: Suite) -> None:
    """Score modifiers and the flash-attn drop-in, in bf16 decode at 32,768 tokens."""
    filled = Asserted(DECODE)
    t5 = kvstore.RelativeBias(torch.arange(128, dtype=torch.int32) // 4, torch.randn(32, DECODE.heads))
    modifiers = {
        "softcap": {"softcap": 30.0},
        "ALiBi": {"alibi_slopes": kvstore.alibi_slopes(DECODE.heads)},
        "sink logits": {"sink_logits": torch.randn(DECODE.heads)},
        "T5 buckets": {"relative_bias": t5},
    }
    cases = {f"kvstore {name}": partial(filled.case, **option) for name, option in {"plain": {}, **modifiers}.items()}
    layouts = {"drop-in, paged": True, "drop-in, contiguous": False}
    ms = suite.time(cases | {f"kvstore {name}": partial(_drop_in, filled, paged) for name, paged in layouts.items()})
    for name in (*modifiers, *layouts):
        bound = 1.2 if name in modifiers else 1.3
        suite.at_most(f"{name}: time over plain attend", ms[f"kvstore {name}"] / ms["kvstore plain"], bound)


def windows(suite: Suite) -> None:
    """1,024 keys of at least 131,072, as a window and scattered, against a sequence of 1,024."""
    copies = copies_beyond_l3(SHORT.bf16_bytes)
    filled = Asserted(Shape(LONG.length + copies * SHORT.length))
    cache, (seq,), q = filled.cache, filled.seqs, filled.q

    def dense() -> Case:
        short = Asserted(Shape(SHORT.length, batch=copies), layers=1)
        calls = [partial(short.cache.attend, 0, short.cache.view([each], [1]), q) for each in short.seqs]
        return Case(calls, short.checked_error())

    def window() -> Case:
        # Each fork ends in another place, so no two windows share memory.
        steps = [filled.step([cache.fork(seq, LONG.length + copy * SHORT.length)]) for copy in range(copies)]
        calls = [partial(cache.attend, 0, step, q, window=SHORT.length) for step in steps]
        return Case(calls, filled.checked_error(window=SHORT.length))

    def scattered() -> Case:
        orders = torch.rand(LONG.kv_heads, LONG.length).argsort().int()
        lists = [keys.sort().values[None] for keys in orders.split(SHORT.length, dim=1)[:copies]]
        calls = [partial(cache.attend, 0, filled.step(), q, visible=keys) for keys in lists]
        return Case(calls, filled.checked_error(visible=lists[0]))

    ms = suite.time({"kvstore dense": dense, "kvstore window": window, "kvstore scattered": scattered})
    suite.at_most("window: time over dense", ms["kvstore window"] / ms["kvstore dense"], 1.2)
    suite.at_most("scattered keys: time over dense", ms["kvstore scattered"] / ms["kvstore dense"], 2.0)


def latent(suite: Suite) -> None:
    """Latent decode at 8,192 tokens, 128 heads on one of 576."""
    filled = Asserted(LATENT, v_head_dim=LATENT_VALUES, v_from_k=True)
    flops = 2 * LATENT.length * LATENT.heads * (LATENT.head_dim + LATENT_VALUES)
    ms = suite.time({"kvstore latent": filled.case, ARITHMETIC: partial(arithmetic, flops)}, rounds=9)
    suite.at_least("share of the f32 matrix-product rate", ms[ARITHMETIC] / ms["kvstore latent"], 0.5)


def _append(filled: Filled) -> Case:
    cache, k = filled.cache, filled.q[:, : filled.shape.kv_heads]
    seqs = [cache.fork(filled.seqs[0])]
    return Case([lambda: cache.update(0, cache.extend(seqs, [1]), k, k)] * 64)


def _retrieval(suite: Suite, shape: Shape, least_speed: float, **more_cases: partial[Case]) -> dict[str, float]:
    sparse = kvstore.Sparse(4096, dense_layers=0)
    filled, plain = Asserted(shape, sparse=sparse), "kvstore sparse, compensate=False"
    cases = {
        "kvstore dense": partial(filled.case, sparse=False),
        "kvstore sparse": partial(filled.case, sparse=sparse),
        plain: partial(filled.case, sparse=kvstore.Sparse(4096, dense_layers=0, compensate=False)),
        "kvstore select alone": lambda: Case([partial(filled.cache.select, 0, filled.step(), filled.q)]),
    }
    ms = suite.time(cases | more_cases, rounds=15)
    suite.at_least("sparse speed over dense", ms["kvstore dense"] / ms["kvstore sparse"], least_speed)
    suite.at_most("sparse time over that without compensation", ms["kvstore sparse"] / ms[plain], 1.1)

    short = Asserted(Shape(8192), layers=1, sparse=sparse)
    appends = {"kvstore append at 8,192": partial(_append, short), "kvstore append here": partial(_append, filled)}
    append_ms = suite.time(appends, cold=False)
    # The cost must not grow with the length; the bound leaves room for timing noise alone.
    suite.at_most(
        "append time over that at 8,192", append_ms["kvstore append here"] / append_ms[next(iter(appends))], 1.1
    )
    return ms


def sparse(suite: Suite) -> None:
    """Retrieval with a budget of 4,096 at 131,072 tokens, selection included."""
    ms = _retrieval(suite, LONG, 7, **{READ: partial(limit.read, LONG.bf16_bytes)})
    suite.at_most("sparse time over reading the bf16 cache", ms["kvstore sparse"] / ms[READ], 1 / 6)


def million(suite: Suite) -> None:
    """Retrieval with a budget of 4,096 at 1,048,576 tokens, selection included. Needs 9 GB of memory."""
    _retrieval(suite, Shape(2**20), 12)

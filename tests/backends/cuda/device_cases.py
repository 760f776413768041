"""Uses of the public interface that must give on any device what they give on the CPU.

`python -m tests.backends.cuda.device_cases` runs them all on the pretended device.
"""

import contextlib
import dataclasses
import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map

import kvstore
from kvstore.gpu import prompts
from kvstore.native import selfcheck
from kvstore.retrieval import prefill
from tests.backends.cuda import fused_stand_in
from tests.support.retrieval import small_sparse


def normal(device, *shape):
    return torch.randn(shape).to(device)


def cache_story(device, folder, **options):
    cache = kvstore.KVCache(2, 2, 32, kv_dtype="f32", device=device, **options)
    seqs, results = [cache.new_sequence(), cache.new_sequence()], []
    for counts in ([2500, 40], [1, 1], [1, 3], [1, 1]):
        step = cache.extend(seqs, counts)
        for layer in range(2):
            cache.update(layer, step, *normal(device, 2, sum(counts), 2, 32))
            if counts[0] == 1:
                results.append(cache.attend(layer, step, normal(device, sum(counts), 4, 32), return_lse=True))
    if cache.sparse:
        q = normal(device, 2, 4, 32)
        cache.observe(0, step, q)
        cache.set_anchors(0, seqs[0], 2 * cache.anchors(0, seqs[0]))
        results += [cache.select(0, step, q), cache.recall(0, step, q), cache.importance(0, seqs[0])]
    fork = cache.fork(seqs[0], 2490)
    cache.overwrite(1, fork, 2470, *normal(device, 2, 5, 2, 32))
    cache.free(seqs[0])
    cache.save(folder / "cache", fork)
    loaded = cache.load(folder / "cache")
    return results, cache.get(1, loaded, 2400), cache.attend(1, cache.view([loaded], [1]), normal(device, 1, 4, 32))


def drop_in(device, folder):
    (k_cache, v_cache), (k, v), q = (
        normal(device, 2, 2, 64, 2, 32),
        normal(device, 2, 2, 3, 2, 32),
        normal(device, 2, 3, 4, 32),
    )
    lengths, starts = (torch.tensor(values, dtype=torch.int32).to(device) for values in ([40, 9], [0, 3, 6]))
    appended = kvstore.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, *normal(device, 2, 64, 8), lengths, cache_leftpad=lengths // 4, causal=True
    )
    return (
        appended,
        k_cache,
        kvstore.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), starts, starts, 3, 3),
    )


def known_answers(device, folder):
    selfcheck.require_right_answers(device, selfcheck.checks(short=True, gpu=device.type != "cpu"))
    return []


def model_on(device, family, **options):
    from tests.hf import models  # Only these cases need transformers.

    return models, kvstore.patch(models.build(family).to(device), **options)


def generate(family, device, folder, lengths=(90, 23), generation=None, **options):
    models, model = model_on(device, family, **options)
    inputs = {name: x.to(device) for name, x in models.left_padded(lengths).items()}
    return list(models.run(model, **inputs, max_new_tokens=3, **generation or {}).logits)


def reuse_a_saved_prompt(device, folder):
    models, model = model_on(device, "llama")
    prompt, cache = models.tokens(1, 60).to(device), kvstore.hf.PagedCache(model)
    cache.prefill(model, prompt[:, :50])
    cache.save(folder / "prompt")
    cache = kvstore.hf.PagedCache.from_dynamic(kvstore.hf.PagedCache.load(folder / "prompt", model).to_dynamic(), model)
    loaded = kvstore.hf.PagedCache.load(folder / "prompt", model)
    return list(models.run(model, prompt, past_key_values=loaded).logits), cache.get_seq_length()


def batch_of_requests(device, folder, **generation):
    models, model = model_on(device, "llama")
    prompts = [models.tokens(length).tolist() for length in (40, 7, 70)]
    return kvstore.hf.generate_batch(model, prompts, 4, progress=False, **generation)


def sparse_prefill(device, folder, **options):
    """A GPU reads densely. The format is f32, as in 16 bits its tensor cores round the weights and the CPU does not."""
    sparse = small_sparse(prefill_mass=None if device.type == "cpu" else 0.5)
    cache = kvstore.KVCache(1, 2, 32, kv_dtype="f32", sparse=sparse, device=device, **options)
    prefill._say_dense.cache_clear()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            step, (q, k) = cache.extend([cache.new_sequence()], [900]), normal(device, 2, 900, 2, 32)
            cache.update(0, step, k, k)
            out = cache.attend(0, step, q)
    assert sum("prompts are read densely" in str(each.message) for each in said) == (device.type != "cpu")
    return [out]


@contextlib.contextmanager
def fused_calls(device):
    """The pretended device must call torch's fused attention. A real GPU has none for float32."""
    if device.type != "pretend":
        yield
        return
    with fused_stand_in.active(device.type) as calls:
        yield
    assert calls


def fused_prompt(device, folder, **options):
    cache = kvstore.KVCache(1, 2, 32, kv_dtype="f32", device=device, **options)
    seqs, results = [cache.new_sequence(), cache.new_sequence()], []
    with fused_calls(device):
        for counts in ([300, 20], [270, 256], [300]):
            cache.update(0, step := cache.extend(seqs[: len(counts)], counts), *normal(device, 2, sum(counts), 2, 32))
            results.append(cache.attend(0, step, normal(device, sum(counts), 4, 32), return_lse=True))
    return results


def long_prompt(device, folder, family="llama", **options):
    """A model's prompt is read from its own keys, which are not gathered from the pool again."""
    with fused_calls(device), mock.patch.object(prompts.Lender, "gather", side_effect=AssertionError):
        return generate(family, device, folder, lengths=(300, 60), **options)


def mixed_step(device, folder, counts=(1, 300, 1, 0, 40, 3), **options):
    cache = kvstore.KVCache(2, 2, 32, kv_dtype="f32", device=device, **options)
    seqs = [cache.new_sequence() for _ in counts]
    for step in (cache.extend(seqs, [400] * len(seqs)), None):
        step = step or cache.extend(seqs, counts)
        for layer in range(2):
            cache.update(layer, step, *normal(device, 2, step.shape.tokens, 2, 32))
    with fused_calls(device):
        q = normal(device, sum(counts), 4, 32)
        return [cache.attend(layer, step, q, return_lse=True, scale=0.1) for layer in range(2)], cache.read_counts()


PINNED = {"sparse": dataclasses.replace(small_sparse(selector="minmax"), dense_layers=1), "offload": "cpu"}
CACHE_CASES = {
    "mixed step": mixed_step,
    "mixed step, offloaded": partial(mixed_step, offload="cpu"),
    "mixed step, pinned": partial(mixed_step, **PINNED),
    "pinned": partial(cache_story, **PINNED),
    "fused prompt": fused_prompt,
    "fused prompt, offloaded": partial(fused_prompt, offload="cpu"),
    "fused prompt in a window": partial(fused_prompt, window=100),
    "sparse prefill": sparse_prefill,
    "sparse prefill, in a file": lambda device, folder: sparse_prefill(device, folder, offload=folder),
    "dense": cache_story,
    "window": partial(cache_story, window=100, sink_tokens=4),
    "sparse": partial(cache_story, sparse=small_sparse(selector="minmax", reuse_tokens=2, reuse_layers=2, preselect=1)),
    "drop-in": drop_in,
    "known answers": known_answers,
}
MODEL_CASES = {
    **{family: partial(generate, family) for family in ("llama", "gemma2", "gpt_oss", "deepseek_v3", "t5")},
    "long prompt": long_prompt,
    "long prompt, offloaded": partial(long_prompt, offload="cpu"),
    "long prompt, with windows and sink logits": partial(long_prompt, family="gpt_oss"),
    "beams": partial(generate, "llama", generation={"num_beams": 2}),
    "prompt lookup": partial(generate, "llama", lengths=[90], generation={"prompt_lookup_num_tokens": 2}),
    "streaming": partial(generate, "llama", streaming=kvstore.Streaming(window=12, sink_tokens=3)),
    "retrieval": partial(generate, "llama", sparse=small_sparse(1, selector="minmax", preselect=1)),
    "retrieval, pinned": partial(generate, "llama", **PINNED),
    "retrieval and windows, pinned": partial(generate, "gemma2", lengths=(300, 23), **PINNED),
    "saved prompt": reuse_a_saved_prompt,
    "scheduler": batch_of_requests,
    "scheduler with a penalty": partial(batch_of_requests, repetition_penalty=1.5),
}


def check(case, device, folder):
    def results(where):
        torch.manual_seed(0)
        with torch.no_grad():
            return tree_map(partial(brought_from, where), case(where, folder))

    def brought_from(where, x):
        assert not isinstance(x, torch.Tensor) or x.device == where
        return x.cpu() if isinstance(x, torch.Tensor) else x

    torch.testing.assert_close(results(device), results(torch.device("cpu")), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    import kvstore.hf
    from tests.backends.cuda import pretend_device

    pretend_device.admit()
    failed = []
    for name, case in {**CACHE_CASES, **MODEL_CASES}.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(case, pretend_device.DEVICE, Path(folder))
            except Exception:
                failed.append(name)
                print(f"{name}:\n{traceback.format_exc()}")
    sys.exit(f"failed: {failed}" if failed else 0)

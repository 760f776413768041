"""Uses of the public interface that must give on any device what they give on the CPU.

`python -m tests.backends.cuda.device_cases` runs them all on the pretended device.
"""

import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map

import kvstore
from kvstore.blocks import prompts
from kvstore.native import selfcheck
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
    selfcheck.require_right_answers(device)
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


def sparse_prefill(device, folder):
    cache = kvstore.KVCache(1, 2, 32, sparse=small_sparse(prefill_mass=0.5), device=device)
    step, (q, k) = cache.extend([cache.new_sequence()], [900]), torch.randn(2, 900, 2, 32).to(device)
    cache.update(0, step, k, k)
    return [cache.attend(0, step, q)]


def fused_prompt(device, folder, **options):
    cache = kvstore.KVCache(1, 2, 32, kv_dtype="f32", device=device, **options)
    seq, results = cache.new_sequence(), []
    with mock.patch.object(prompts, "fused_attention", wraps=prompts.fused_attention) as fused:
        for count in (300, 270):
            cache.update(0, step := cache.extend([seq], [count]), *normal(device, 2, count, 2, 32))
            results.append(cache.attend(0, step, normal(device, count, 4, 32), return_lse=True))
    assert fused.called == (device.type != "cpu")
    assert all(call.args[1].device == device for call in fused.call_args_list)
    return results


def long_prompt(device, folder, **options):
    with mock.patch.object(prompts, "fused_attention", wraps=prompts.fused_attention) as fused:
        logits = generate("llama", device, folder, lengths=(300, 260), **options)
    assert fused.called == (device.type != "cpu")
    return logits


CACHE_CASES = {
    "fused prompt": fused_prompt,
    "fused prompt, offloaded": partial(fused_prompt, offload="cpu"),
    "sparse prefill": sparse_prefill,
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
    "beams": partial(generate, "llama", generation={"num_beams": 2}),
    "prompt lookup": partial(generate, "llama", lengths=[90], generation={"prompt_lookup_num_tokens": 2}),
    "streaming": partial(generate, "llama", streaming=kvstore.Streaming(window=12, sink_tokens=3)),
    "retrieval": partial(generate, "llama", sparse=small_sparse(1, selector="minmax", preselect=1)),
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

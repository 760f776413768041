"""`PrefixCache` in memory: every request gets a fresh cache's answer, and reads only what is new."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
import transformers

import kvstore
from kvstore import PrefixCache, Sparse
from kvstore.hf import PagedCache, Scheduler, generate_batch
from tests.hf.models import (
    IMAGE_TOKEN,
    assert_same_run,
    build,
    build_vision,
    count_tokens,
    patched,
    prompt_tokens,
    run,
    stock,
    tokens,
)
from tests.hf.test_checkpoints import text
from tests.hf.test_cli import save_model
from tests.hf.test_reuse import adapted
from tests.hf.test_scheduler import alone, drain

ROOMY = 1 << 30
BLOCK_BYTES = 2 * 2 * 2 * 32 * 16 * 4  # of the tiny Llama: layers, keys and values, heads, tokens, channels, float32
SMALL_BUDGET = {"sink_tokens": 4, "local_tokens": 16, "dense_layers": 0}
SPARSE = {
    "dense": None,
    "retrieval": Sparse(64, **SMALL_BUDGET),
    "importance": Sparse(64, selector="important", reuse_tokens=4, **SMALL_BUDGET),
    "sparse prefill": Sparse(64, prefill_mass=0.5, **SMALL_BUDGET),
}


def assert_fresh(found, fresh, exact, inputs):
    """In a quantized format, another order of float32 sums can move a code. That is small beside the format's error."""
    expected = run(fresh, **inputs)
    loss = (expected.logits[0] - run(exact, **inputs, max_new_tokens=1).logits[0]).norm() if exact else 0
    if loss < 1e-4:  # all its keys were read from exact copies
        assert_same_run(found, expected)
    else:
        assert found.sequences.tolist() == expected.sequences.tolist()
        assert (torch.stack(found.logits) - torch.stack(expected.logits)).norm(dim=2).mean() < loss / 4


class Served:
    """A model with a prefix cache, beside its twin without one."""

    def __init__(self, family, prefix_cache=None, **options):
        self.prefixes = prefix_cache or PrefixCache(ROOMY)
        self.model, self.fresh = patched(family, prefix_cache=self.prefixes, **options), patched(family, **options)
        self.counts = count_tokens(self.model)
        self.exact = patched(family, **{**options, "kv_dtype": "auto"}) if "kv_dtype" in options else None

    def __call__(self, prompt):
        """Check the answer and the statistics, and return how many of the prompt's tokens were read."""
        self.counts.clear()
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}  # an answer may hold the pad token
        before, self.output = self.prefixes.stats(), run(self.model, **inputs)
        assert_fresh(self.output, self.fresh, self.exact, inputs)
        after, read = self.prefixes.stats(), prompt_tokens(self.counts)
        assert after.missed_tokens - before.missed_tokens == read
        assert after.hit_tokens - before.hit_tokens == prompt.shape[1] - read
        return read


def in_any_order(served, seed, requests=9):
    """Ask about two documents, parts of them and earlier answers. Yield the tokens read and given."""
    rng, history = random.Random(seed), [text(850), tokens(1, 500, seed=99)]
    for document in history * 2:
        yield served(document), document.shape[1]
    for _ in range(requests):
        earlier = rng.choice(history)
        kept = rng.choice([earlier.shape[1], earlier.shape[1], rng.randrange(1, earlier.shape[1])])
        prompt = torch.cat([earlier[:, :kept], tokens(1, rng.choice([0, 1, 9, 70]), seed=rng.randrange(3))], 1)
        yield served(prompt), prompt.shape[1]
        history.append(served.output.sequences)


def combinations():
    """All as slow tests, and by default a sample in which every two settings meet or nearly so."""
    for i, family in enumerate(["llama", "gemma2", "qwen3_5_text"]):
        for j, kv_dtype in enumerate(["auto", "q8_0", "rot4"]):
            for k, sparse in enumerate(SPARSE):
                yield pytest.param(family, kv_dtype, sparse, marks=() if (i + j + k) % 4 == 0 else pytest.mark.slow)


@pytest.mark.parametrize("room", ["roomy", "tight", "disk"])
@pytest.mark.parametrize(("family", "kv_dtype", "sparse"), list(combinations()))
def test_any_order_of_requests_gets_the_answers_of_a_fresh_cache(family, kv_dtype, sparse, room, tmp_path):
    served = Served(family, kv_dtype=kv_dtype, sparse=SPARSE[sparse])
    if room != "roomy":
        served(text(850))
        most = served.prefixes.stats().used_bytes * 5 // 4  # for one document, but not for both
        prefixes = PrefixCache(most, directory=tmp_path if room == "disk" else None)
        served = Served(family, prefixes, kv_dtype=kv_dtype, sparse=SPARSE[sparse])
    read, given = np.array(list(in_any_order(served, seed=len(family) + len(sparse)))).T
    assert read.sum() < given.sum()
    if room != "tight":
        assert read[2:4].max() < 128 + 64  # at most a question that is read densely, from the start of its tile
    elif family == "llama":
        assert read[2] == 850
    assert room == "roomy" or served.prefixes.stats().used_bytes <= most


@pytest.mark.parametrize(
    ("family", "second"), [("llama", 20), ("deepseek_v3", 20), ("gemma2", 20), ("lfm2", 128), ("nemotron_h", 128)]
)
def test_requests_read_only_what_is_new(family, second):
    """A recurrent model first goes back to its checkpoint before the question, and takes one where the texts part."""
    served = Served(family)
    assert [served(text(300, seed)) for seed in (1, 2, 3, 1)] == [320, second, 20, 1]
    assert served(torch.cat([served.output.sequences, tokens(1, 9)], 1)) == 1 + 9  # the last new token was never read
    assert served(tokens(1, 50, seed=5)) == 50


@pytest.mark.parametrize(("sparse", "read"), [("retrieval", 20), ("importance", 128), ("sparse prefill", 720 - 576)])
def test_what_sparse_attention_has_shaped_is_read_again(sparse, read):
    served = Served("llama", sparse=SPARSE[sparse])
    assert [served(text(700, seed)) for seed in (1, 2)] == [720, read]
    assert served(torch.cat([served.output.sequences, tokens(1, 200)], 1)) == 206 + (read if read > 128 else 0)


def test_a_document_is_stored_once():
    served = Served("llama")
    for seed in range(1, 11):
        served(text(320, seed))
    assert served.prefixes.stats().used_bytes == (10 + 10) * BLOCK_BYTES
    pool = served.output.cache.runner.store.pools.kinds[0].cache.pool
    del served.output
    assert pool.allocator.used == 20
    served.prefixes.clear()
    assert (served.prefixes.stats().used_bytes, pool.allocator.used) == (0, 0)


def test_the_least_recently_used_goes_first():
    served, (a, b, c) = Served("llama", PrefixCache(5 * BLOCK_BYTES)), (tokens(1, 50, seed=seed) for seed in (1, 2, 3))
    assert [served(prompt) for prompt in (a, b, a, c, a, b)] == [50, 50, 1, 50, 1, 50]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_each_row_of_a_padded_batch_starts_from_its_own_prefix(family):
    served, texts = Served(family), [text(200, 1)[0], text(200, 2, 3)[0], tokens(90, seed=4), tokens(5, seed=5)]
    served(text(200))
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side="left")
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    assert_same_run(run(served.model, **inputs), run(stock(family), **inputs))
    assert served.prefixes.stats().hit_tokens == 2 * 200
    assert served(texts[2][None]) == 1


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}, {"prompt_lookup_num_tokens": 3}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_every_mode_of_generate_starts_from_it_and_leaves_its_prompt(family, options):
    served = Served(family)
    served(text(100))
    assert_same_run(run(served.model, text(100, 1, 1), **options), run(stock(family), text(100, 1, 1), **options))
    assert served.prefixes.stats().hit_tokens == 100
    assert served(text(100, 1, 1, 2)) == 20


def test_a_pipeline_uses_it(tmp_path):
    tokenizer, served = transformers.AutoTokenizer.from_pretrained(save_model(tmp_path)), Served("llama")
    own, fresh = (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        for model in (served.model, served.fresh)
    )
    for prompt in ("Be brief. Who?", "Be brief. Why?"):
        assert own(prompt, max_new_tokens=4, do_sample=False) == fresh(prompt, max_new_tokens=4, do_sample=False)
    assert served.prefixes.stats().hit_tokens == len("Be brief. Wh")


@pytest.mark.parametrize("sparse", ["dense", "importance", "sparse prefill"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_the_scheduler_and_generate_start_from_each_other(family, sparse):
    served, ending = Served(family, sparse=SPARSE[sparse]), [1, 2, 3, 4, 5, 6, 7]
    prompts = [text(704, seed, *ending)[0].tolist() for seed in (1, 2, 3, 4)]
    expected = [alone(served.fresh, prompt, max_new_tokens=6) for prompt in prompts]
    assert generate_batch(served.model, prompts[:2], 6) == expected[:2]
    assert served(torch.tensor(prompts[2:3])) == 160
    scheduler = Scheduler(served.model)
    scheduler.add(prompts[3], 6)
    assert drain(scheduler) == expected[3:]
    assert (scheduler.stats().shared_tokens, scheduler.stats().read_tokens) == (704, 160 + 5)
    assert served.prefixes.stats().hit_tokens == 3 * 704


def test_max_tokens_caps_a_request_and_not_the_prefix_cache():
    served = Served("llama", max_tokens=128)
    assert [served(text(100, seed)) for seed in (1, 2, 3)] == [120, 20, 20]
    prompts = [text(100, seed)[0].tolist() for seed in (4, 5, 6)]
    assert generate_batch(served.model, prompts, 6) == generate_batch(served.fresh, prompts, 6)
    with pytest.raises(kvstore.CacheFullError):
        run(served.model, text(100, 1, 2))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_threads_share_one_cache_and_one_copy_of_what_they_read_at_once(family, tmp_path):
    served, together = Served(family, PrefixCache(ROOMY, directory=tmp_path)), Barrier(4, timeout=60)
    prompts = [text(320, seed)[0].tolist() for seed in range(1, 13)]
    count = served.prefixes.count
    served.prefixes.count = lambda *tokens: (count(*tokens), together.wait())  # the first four all miss

    def ask(prompt):
        answer = alone(served.model, prompt, max_new_tokens=6)
        served.prefixes.flush()
        return answer

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, prompts)) == [alone(served.fresh, prompt, max_new_tokens=6) for prompt in prompts]
    assert served.prefixes.stats().missed_tokens >= 4 * 340
    pool = PagedCache(served.model).runner.store.pools.kinds[0].cache.pool
    # Each of a hybrid's checkpoints has a last block of its own.
    assert pool.allocator.used <= 10 + 12 * (1 if family == "llama" else 5)


def test_an_answer_that_is_broken_off_loses_no_prompt():
    served = Served("lfm2")
    with pytest.raises(ZeroDivisionError):
        run(served.model, text(100), logits_processor=[lambda *_: 1 / 0])
    assert served(text(100, 1)) == 20


def test_a_request_with_its_own_cache_leaves_it_alone():
    served = Served("llama")
    cache = run(served.model, text(100), cache=PagedCache(served.model)).cache
    generate_batch(served.model, text(100, 1).tolist(), 2, cache=cache)
    assert served.prefixes.stats() == PrefixCache(0).stats()


def test_other_weights_and_adapters_never_hit():
    prefixes = PrefixCache(ROOMY)
    reference, model = adapted(), kvstore.patch(adapted(), prefix_cache=prefixes)

    def hits(**options):
        before = prefixes.stats().hit_tokens
        assert_same_run(run(model, text(50), **options), run(reference, text(50), **options))
        return prefixes.stats().hit_tokens - before

    for name, expected in (("one", 0), ("two", 0), ("one", 49)):
        for each in (reference, model):
            each.set_adapter(name)
        assert hits() == expected
    with reference.disable_adapter(), model.disable_adapter():
        assert hits() == 0
    assert [hits(adapter_names=["two"]), hits(adapter_names=["two"])] == [0, 0]
    with torch.no_grad():
        for each in (reference, model):
            each.get_input_embeddings().weight.mul_(1.5)
    assert [hits(), hits()] == [0, 49]


def test_other_inputs_never_hit():
    served = Served("llama")
    served(text(50))
    for inputs in ({"position_ids": torch.arange(50)[None] * 2}, {"output_hidden_states": True}):
        assert_same_run(run(served.model, text(50), **inputs), run(served.fresh, text(50), **inputs))
    assert served.prefixes.stats().hit_tokens == 1  # only the first position is the same

    prefixes, reference, prompt = PrefixCache(ROOMY), build_vision("gemma3"), text(30)
    model, prompt[:, 20:24] = kvstore.patch(copy.deepcopy(reference), prefix_cache=prefixes), IMAGE_TOKEN
    for image in torch.randn(2, 1, 3, 8, 8):
        assert_same_run(run(model, prompt, pixel_values=image), run(reference, prompt, pixel_values=image))
    assert prefixes.stats().hit_tokens == 20


def test_keys_of_other_rotary_frequencies_never_hit():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = kvstore.patch(
        build("llama", max_position_embeddings=64, rope_parameters=rope), prefix_cache=PrefixCache(ROOMY)
    )
    for length in (40, 60, 100, 120, 50, 100):
        reference = build("llama", max_position_embeddings=64, rope_parameters=rope)
        assert_same_run(run(model, text(length)), run(reference, text(length)))


def test_it_keeps_no_model_alive_and_follows_a_copy_of_one():
    served = Served("llama")
    served(text(50))
    run(copy.deepcopy(served.model), text(50))
    assert served.prefixes.stats().missed_tokens == 100
    run(pickle.loads(pickle.dumps(kvstore.patch(build("llama"), prefix_cache=served.prefixes))), text(50))
    assert served.prefixes.stats().missed_tokens == 100
    prefixes, model = served.prefixes, weakref.ref(served.model)
    del served
    gc.collect()
    assert model() is None and prefixes.stats().used_bytes > 0


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda _: PrefixCache(-1), ValueError, "max_bytes is -1"),
        (lambda _: PrefixCache("1G"), TypeError, "max_bytes"),
        (lambda _: PrefixCache(1, max_disk_bytes=1), ValueError, "needs a directory"),
        (lambda _: PrefixCache(1, directory=3), TypeError, "directory is 3"),
        (lambda _: PrefixCache(1, directory=__file__), FileExistsError, "test_prefix_cache"),
        (lambda _: patched("llama", prefix_cache=1 << 30), TypeError, "kvstore.PrefixCache"),
        (lambda _: patched("t5", prefix_cache=PrefixCache(1)), kvstore.UnsupportedModelError, "decoder-only"),
        (
            lambda path: patched("llama", prefix_cache=PrefixCache(1, directory=path), on_attend=print),
            ValueError,
            "on_attend",
        ),
    ],
)
def test_bad_arguments_are_named(make, error, message, tmp_path):
    with pytest.raises(error, match=message):
        make(tmp_path)

"""kvstore reuses keys by itself only for the model that would compute them again: edits, hooks and salts."""

import copy
import errno
import gc
import os
import random
import sys
import types
import weakref
from functools import wraps

import peft
import pytest
import torch
import transformers

import kvstore
from kvstore import PrefixCache
from kvstore.engine.prefixes import chain
from kvstore.engine.prefixes.directory import Directory
from kvstore.hf import PagedCache, Scheduler, generate_batch
from kvstore.hf.model.state import patch_of
from kvstore.hf.step import inputs
from tests.backends.test_process import run_python
from tests.hf.models import (
    DECODERS,
    IMAGE_TOKEN,
    assert_close,
    assert_same_run,
    build,
    build_vision,
    patched,
    run,
    tokens,
)
from tests.hf.test_compiled_steps import use_backend
from tests.hf.test_scheduler import alone, drain

TEXT, ROOMY = tokens(1, 70), 1 << 30
NO_SHARING = "requests without a cache_salt share no prefixes"


def layer(model):
    return model.model.layers[0]


def fused_step(model):
    weight = layer(model).self_attn.v_proj.weight
    weight.grad = torch.eye(*weight.shape).flip(0) * (torch.arange(len(weight)) == 0)[:, None]
    torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True).step()


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self._gain = inner, torch.ones(32)

    def forward(self, x):
        return self.inner(x) * self._gain


EDITS = {
    "one row through .data": ("llama", lambda m: m.get_input_embeddings().weight.data[TEXT[0, 3]].neg_()),
    "a fused optimizer": ("llama", fused_step),
    "scaling": ("llama", lambda m: setattr(layer(m).self_attn, "scaling", 1.0)),
    "activation": ("llama", lambda m: setattr(layer(m).mlp, "act_fn", torch.nn.Tanh())),
    "epsilon": ("llama", lambda m: setattr(layer(m).input_layernorm, "variance_epsilon", 1.0)),
    "a router's top_k": ("mixtral", lambda m: setattr(layer(m).mlp.gate, "top_k", 1)),
    "an unsaved buffer": ("gemma2", lambda m: m.get_input_embeddings().embed_scale.data.mul_(0.1)),
    "a shared module": ("llama", lambda m: setattr(m.model.layers[1], "mlp", layer(m).mlp)),
    "the order of layers": ("llama", lambda m: m.model.layers.insert(0, m.model.layers.pop(1))),
}


def hits(model, reference, prefixes, **options):
    before = prefixes.stats().hit_tokens
    assert_same_run(run(model, TEXT, **options), run(reference, TEXT))
    return (prefixes.stats().hit_tokens - before) // 32 * 32  # a directory serves whole blocks, or a whole text


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_model_neither_takes_the_old_keys_nor_gives_its_own(name, on_disk, tmp_path):
    (family, edit), prefixes = EDITS[name], PrefixCache(0, directory=tmp_path) if on_disk else PrefixCache(ROOMY)
    model, reference = kvstore.patch(build(family), prefix_cache=prefixes), build(family)
    assert [hits(model, reference, prefixes) for _ in range(2)] == [0, 64]
    for each in (model, reference):
        edit(each)
    assert [hits(model, reference, prefixes) for _ in range(2)] == [0, 64]
    assert hits(kvstore.patch(build(family), prefix_cache=prefixes), build(family), prefixes) == 64 * on_disk


@pytest.mark.parametrize(
    "edit", [lambda own: own.lora_variant.clear(), lambda own: own.lora_dropout.update({"default": torch.nn.Tanh()})]
)
def test_an_edit_inside_an_adapter_layer_takes_no_old_keys(edit):
    config = peft.LoraConfig(r=4, target_modules=["k_proj"], init_lora_weights=False, use_dora=True)
    reference, prefixes = peft.get_peft_model(build("llama"), config).eval(), PrefixCache(ROOMY)
    model = kvstore.patch(copy.deepcopy(reference), prefix_cache=prefixes)
    assert [hits(model, reference, prefixes) for _ in range(2)] == [0, 64]
    for each in (model, reference):
        edit(layer(each.get_base_model()).self_attn.k_proj)
    assert [hits(model, reference, prefixes) for _ in range(2)] == [0, 64]


def test_a_prefix_cache_lets_go_of_the_pools_of_a_model_that_is_gone_or_patched_again(tmp_path):
    prefixes, pools = PrefixCache(ROOMY, directory=tmp_path), []
    for patches in (1, 2):
        model = build("llama", seed=patches)
        for _ in range(patches):
            run(kvstore.patch(model, prefix_cache=prefixes), TEXT)
            pools.append(weakref.ref(patch_of(model).runtime.pools()))
        gc.collect()
    run(model, TEXT)
    gc.collect()
    assert [each() is not None for each in pools] == [False, False, True]
    assert hits(kvstore.patch(build("llama", seed=1), prefix_cache=prefixes), build("llama", seed=1), prefixes) == 64


def test_a_module_of_the_callers_needs_a_salt_and_its_tensors_count():
    prefixes, model = PrefixCache(ROOMY), build("llama")
    layer(model).mlp = Scaled(layer(model).mlp)
    reference, model = copy.deepcopy(model), kvstore.patch(model, prefix_cache=prefixes)
    with pytest.warns(match=f"{NO_SHARING}.*a module of the caller's as model.layers.0.mlp"):
        assert [hits(model, reference, prefixes, cache_salt=own) for own in (None, None, "", "")] == [0, 0, 0, 64]
    for each in (model, reference):
        layer(each).mlp._gain[3] = 9
    assert hits(model, reference, prefixes, cache_salt="") == 0


@pytest.mark.parametrize(
    ("owner", "name", "code"),
    [
        (lambda model: layer(model).mlp, "forward", lambda _: torch.zeros_like),
        (lambda model: layer(model).mlp, "forward", lambda model: model.model.layers[1].mlp.forward),
        (lambda model: type(layer(model).input_layernorm), "_norm", lambda _: lambda _, x: x),
        (lambda model: sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda _: lambda q, k, *_: (q, k)),
    ],
)
def test_any_replaced_code_counts_as_a_hook(owner, name, code, monkeypatch):
    prefixes, reference = PrefixCache(ROOMY), build("gemma2")
    run(model := kvstore.patch(build("gemma2"), prefix_cache=prefixes), TEXT)
    for each in (model, reference):
        monkeypatch.setattr(owner(each), name, code(each))
    with pytest.warns(match=f"{NO_SHARING}.*a replaced {name}"):
        assert hits(model, reference, prefixes) == 0


def test_a_salt_may_stand_in_a_generation_config():
    model = patched("llama", prefix_cache=(prefixes := PrefixCache(ROOMY)))
    for salt, expected in (("a", 0), ("b", 0), ("a", 2 * 69)):
        config, before = transformers.GenerationConfig(cache_salt=salt, max_new_tokens=1), prefixes.stats().hit_tokens
        model.generate(TEXT, generation_config=config)
        generate_batch(model, TEXT.flip(1).tolist(), generation_config=config)
        assert prefixes.stats().hit_tokens - before == expected


@pytest.mark.parametrize("change", ["config", "autocast"])
def test_a_request_that_ran_through_a_change_leaves_nothing(change):
    model = kvstore.patch(build("olmo"), prefix_cache=(prefixes := PrefixCache(ROOMY)))
    (scheduler := Scheduler(model, chunk_tokens=32)).add(TEXT[0], 3)
    with torch.autocast("cpu", enabled=change == "autocast"):
        scheduler.step()
    model.config.clip_qkv = 0.1 if change == "config" else None
    drain(scheduler)
    assert prefixes.stats().used_bytes == 0


@torch.no_grad()
def test_keys_around_an_unseen_write_are_neither_saved_nor_scheduled_from(tmp_path):
    model, reference = patched("llama"), build("llama")
    before = PagedCache(model).prefill(model, TEXT[:, :60])
    for each in (model, reference):
        EDITS["one row through .data"][1](each)
    after = model(TEXT).cache
    (scheduler := Scheduler(model)).add(TEXT[0], 1, cache=before)
    assert drain(scheduler) == [alone(reference, TEXT[0].tolist(), max_new_tokens=1)]
    assert scheduler.stats().shared_tokens == 0
    with pytest.raises(ValueError, match=r"\.data"):
        after.save(tmp_path / "saved")


def test_quantized_activations_count(tmp_path):
    quantization, prefixes = pytest.importorskip("torchao.quantization"), PrefixCache(0, directory=tmp_path)
    configs = quantization.Int8DynamicActivationInt8WeightConfig(), quantization.Int8WeightOnlyConfig()
    for config, expected in zip(configs * 2, (0, 0, 64, 128), strict=True):
        quantization.quantize_(model := build("llama"), config)
        run(kvstore.patch(model, prefix_cache=prefixes), TEXT)
        assert prefixes.stats().hit_tokens == expected


@pytest.mark.parametrize("family", DECODERS)
def test_a_model_as_it_was_loaded_has_no_edits_so_older_directories_serve_it(family, tmp_path):
    build(family).save_pretrained(tmp_path)
    model = kvstore.patch(type(build(family)).from_pretrained(tmp_path, dtype=torch.bfloat16))
    run(model, TEXT, max_new_tokens=2)
    assert patch_of(model).runtime.watcher.edits(model, since_built=True) == []


def replace_forward(module, gain):
    inner = module.forward
    module.forward = wraps(inner)(lambda x: inner(x) * gain[0])


def replace_in_class(module, gain):
    module.__class__ = type(type(module).__name__, (type(module),), {"__module__": type(module).__module__})
    type(module).forward = lambda self, x: super(type(self), self).forward(x) * gain[0]


HOOKS = {
    "hook": lambda module, gain: module.register_forward_hook(lambda _, __, out: out * gain[0]),
    "pre-hook": lambda module, gain: module.register_forward_pre_hook(lambda _, args: args[0] * gain[0]),
    "forward": replace_forward,
    "method": lambda module, gain: setattr(module, "forward", types.MethodType(lambda _, x: x * gain[0], module)),
    "forward of the class": replace_in_class,
}


@pytest.mark.parametrize("hook", HOOKS)
def test_under_a_hook_only_a_salt_shares_prefixes(hook, tmp_path):
    prefixes, gain, reference = PrefixCache(ROOMY, directory=tmp_path), [2.0], build("llama")
    model = kvstore.patch(build("llama"), prefix_cache=prefixes)
    assert [hits(model, reference, prefixes, cache_salt=salt) for salt in (None, "two", None)] == [0, 0, 64]
    for each in (model, reference):
        HOOKS[hook](layer(each).mlp, gain)
    with pytest.warns(UserWarning, match=f"{NO_SHARING}.*(model.layers.0.mlp|LlamaMLP)") as warned:
        assert [hits(model, reference, prefixes, cache_salt=own) for own in (None, None, "two", "two")] == [0, 0, 0, 64]
        gain[0] = -3.0
        assert [hits(model, reference, prefixes, cache_salt=own) for own in (None, "three")] == [0, 0]
    assert len(warned) == 1 and prefixes.flush()
    assert hits(kvstore.patch(build("llama"), prefix_cache=prefixes), build("llama"), prefixes, cache_salt="three") == 0


def test_a_hook_on_all_modules_counts():
    prefixes = PrefixCache(ROOMY)
    model = kvstore.patch(build("llama"), prefix_cache=prefixes)
    run(model, TEXT)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.warns(match=NO_SHARING):
        assert hits(model, build("llama"), prefixes) == 0


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_hook_that_comes_and_goes_within_an_answer_leaves_none_of_that(scheduled):
    prefixes, handles = PrefixCache(ROOMY), []
    model = kvstore.patch(build("llama"), prefix_cache=prefixes)

    def steer(ids, scores):
        if ids.shape[1] == 71:
            handles.append(layer(model).register_forward_hook(lambda _, __, hidden: -hidden))
        if ids.shape[1] == 73:
            handles[0].remove()
        return scores

    if scheduled:
        (scheduler := Scheduler(model)).add(TEXT[0], 8, logits_processor=[steer])
    answer = (
        drain(scheduler)[0] if scheduled else alone(model, TEXT[0].tolist(), max_new_tokens=8, logits_processor=[steer])
    )
    text = torch.cat([TEXT, torch.tensor([answer])], 1)
    assert_same_run(run(model, text), run(build("llama"), text))
    assert prefixes.stats().hit_tokens == 70


def test_running_requests_share_only_under_one_salt_and_the_same_weights():
    model, prompt = patched("llama"), TEXT[0].tolist()
    scheduler, reference = Scheduler(model), build("llama")
    for salt in (None, "a", "a", ""):
        scheduler.add(prompt, 30, cache_salt=salt)
    scheduler.step(), scheduler.step()
    assert scheduler.stats().shared_tokens == 64
    for each in (model, reference):
        EDITS["one row through .data"][1](each)
    scheduler.add(prompt, 5)
    assert drain(scheduler)[4] == alone(reference, prompt, max_new_tokens=5)
    assert scheduler.stats().shared_tokens == 64


def test_under_a_hook_a_request_takes_no_keys_from_before_it_came():
    model, reference, gain, prompt = patched("llama"), build("llama"), [2.0], TEXT[0].tolist()
    for each in (model, reference):
        HOOKS["hook"](layer(each).mlp, gain)
    scheduler = Scheduler(model)
    scheduler.add(prompt, 9, do_sample=True, num_return_sequences=2)
    scheduler.step(), scheduler.step()
    gain[0] = -3.0
    scheduler.add(prompt, 5)
    with pytest.warns(match=NO_SHARING):
        assert drain(scheduler)[2] == alone(reference, prompt, max_new_tokens=5)
    assert scheduler.stats().shared_tokens == 64


def test_a_cache_that_the_caller_holds_may_be_steered_after_its_prompt():
    model, reference = patched("llama"), build("llama")
    caches = [each(TEXT[:, :60]).cache for each in (model, reference)]
    for each in (model, reference):
        HOOKS["hook"](layer(each).mlp, [3.0])
    assert_same_run(run(model, TEXT, cache=caches[0]), run(reference, TEXT, cache=caches[1]))


def test_a_compiled_model_obeys_a_later_hook_and_goes_on_past_the_limit_of_graphs(monkeypatch):
    use_backend(monkeypatch, "eager")
    monkeypatch.setattr(kvstore.hf.compat, "_MOST_GRAPHS", 1)
    model, reference = patched("llama", compile=True), build("llama")
    with pytest.warns(UserWarning, match="does not fit one graph"):
        for rows in (1, 2):
            assert_same_run(run(model, tokens(rows, 9)), run(reference, tokens(rows, 9)))
    for each in (model, reference):
        HOOKS["hook"](layer(each).mlp, [3.0])
    with pytest.warns(UserWarning, match="run eagerly.*a hook on model.layers.0.mlp"):
        assert_same_run(run(model, TEXT), run(reference, TEXT))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "gemma3", "paligemma"])
@torch.no_grad()
def test_a_text_in_several_passes_is_not_placed_by_an_earlier_image(family, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_PASS_SLOTS", 32)
    reference, ids = build_vision(family), tokens(1, 20)
    model, ids[:, 5:9] = kvstore.patch(copy.deepcopy(reference)), IMAGE_TOKEN
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    for each in (model, reference) if family.startswith("qwen") else ():
        each(ids, **image, mm_token_type_ids=(ids == IMAGE_TOKEN).int())
    assert_close(model(TEXT, logits_to_keep=1).logits, reference(TEXT, logits_to_keep=1).logits)


@torch.no_grad()
def test_a_crop_past_the_exact_copies_raises_and_one_to_a_checkpoint_is_exact():
    model, text = patched("llama", kv_dtype="rot4"), tokens(1, 1500)
    cache = PagedCache(model).prefill(model, text[:, :500]).prefill(model, text)
    with pytest.raises(ValueError, match="cannot go back to token 700"):
        cache.crop(-800)
    cache.crop(-1000)
    fresh = PagedCache(model).prefill(model, text[:, :500])
    assert_close(model(text[:, 500:504], cache=cache).logits, model(text[:, 500:504], cache=fresh).logits)


def test_a_chat_takes_less_memory_in_four_bits_than_in_eight():
    used = {}
    for kv_dtype in ("q8_0", "rot4"):
        prefixes, text, used[kv_dtype] = PrefixCache(ROOMY), tokens(1, 874), []
        model = kvstore.patch(build("llama", head_dim=64).bfloat16(), kv_dtype=kv_dtype, prefix_cache=prefixes)
        for turn in range(8):
            text = torch.cat([text, tokens(1, 150, seed=turn)], 1)
            text = model.generate(text, attention_mask=torch.ones_like(text), max_new_tokens=24)
            used[kv_dtype].append(prefixes.stats().used_bytes)
        assert prefixes.stats().missed_tokens == 874 + 8 * 150 + 7
    assert all(four <= eight for four, eight in zip(used["rot4"], used["q8_0"], strict=True)), used


def test_a_full_cap_and_a_full_prefix_cache_never_make_the_pool_grow():
    model = patched("llama", max_tokens=256, prefix_cache=PrefixCache(10 * 16384))
    pool = (cache := PagedCache(model)).runner.store.caches[0].pool
    for seed in range(5):
        run(model, tokens(1, 250, seed=seed))
    assert pool.blocks == 8 + 10 and cache.stats().used_bytes == 0


def test_a_look_up_walks_the_prompt_and_not_the_entries(monkeypatch):
    model, document = patched("llama", prefix_cache=PrefixCache(ROOMY)), tokens(64).tolist()
    generate_batch(model, [document + own for own in tokens(300, 4).tolist()], 1)
    compared, common_length = [], chain.common_length
    monkeypatch.setattr(chain, "common_length", lambda a, b: compared.append(a) or common_length(a, b))
    generate_batch(model, [[*document, 5, 6, 7]], 1)
    assert 0 < len(compared) < 20


def test_writing_lists_the_directory_once_until_another_writer_has_been_there(tmp_path, monkeypatch):
    listings, files = [], Directory._files
    monkeypatch.setattr(Directory, "_files", lambda own: listings.append(own) or files(own))
    caches = [PrefixCache(0, directory=tmp_path, max_disk_bytes=200_000) for _ in range(2)]
    for seed, prefixes in enumerate(caches * 2):
        generate_batch(patched("llama", prefix_cache=prefixes), tokens(10, 40, seed=seed).tolist(), 2)
        assert 150_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200_000
    assert len(listings) == 4


def test_flush_tells_the_truth(tmp_path):
    for most, expected in ((None, True), (1000, False)):
        prefixes = PrefixCache(ROOMY, directory=tmp_path, max_disk_bytes=most)
        run(patched("llama", prefix_cache=prefixes), TEXT)
        for _ in range(2):
            PrefixCache(0, directory=tmp_path).clear()
            assert prefixes.flush() == expected == (prefixes.stats().disk_bytes > 0)


def test_what_is_in_memory_at_exit_is_written_and_a_directory_never_takes_the_whole_disk(tmp_path, monkeypatch):
    source = f"""
import kvstore
from tests.hf.models import patched, run, tokens
run(model := patched("llama", prefix_cache=kvstore.PrefixCache(1e9, directory={str(tmp_path)!r})), tokens(1, 70))
"""
    assert run_python(source).returncode == 0
    used = PrefixCache(0, directory=tmp_path).stats().disk_bytes
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=3 * used))
    model = patched("llama", prefix_cache=(prefixes := PrefixCache(0, directory=tmp_path)))
    assert hits(model, build("llama"), prefixes) == 64
    generate_batch(model, tokens(8, 70, seed=1).tolist(), 2)
    assert used < prefixes.stats().disk_bytes <= 2 * used


def test_the_limit_holds_where_files_get_another_owner_or_locks_are_missing(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "geteuid", lambda uid=os.geteuid(): uid + 1)  # noqa: B008
    monkeypatch.setattr("fcntl.flock", no_locks)
    prefixes, descriptors = PrefixCache(ROOMY, directory=tmp_path, max_disk_bytes=150_000), len(os.listdir("/dev/fd"))
    model = patched("llama", prefix_cache=prefixes)
    for seed in range(6):
        run(model, tokens(1, 100, seed=seed))
        assert prefixes.flush()
    assert 0 < prefixes.stats().disk_bytes == sum(own.stat().st_size for own in tmp_path.glob("*.kvprefix")) <= 150_000
    assert len(os.listdir("/dev/fd")) <= descriptors


class Story:
    """Two models on one directory, each beside a stock twin that gets the same changes. Many changes take turns."""

    def __init__(self, family, seed, folder):
        self.rng, self.texts, self.hooks = random.Random(seed), tokens(3, 70).tolist(), [[], []]
        self.caches = [PrefixCache(most, directory=folder, max_disk_bytes=3e6) for most in (150_000, 0)]
        self.pairs = [(kvstore.patch(build(family), prefix_cache=own), build(family)) for own in self.caches]
        self.gains = [[1.0], [1.0]]

    def request(self, side):
        """A salt says what a hook does, and is otherwise anyone's."""
        prompt = [*self.rng.choice(self.texts)[: self.rng.randrange(30, 90)], self.rng.randrange(3, 6)]
        return prompt, self.rng.choice([None, None, f"gain {self.gains[side]}"])

    def generate(self, side):
        (model, reference), (prompt, salt) = self.pairs[side], self.request(side)
        options = {"input_ids": torch.tensor([prompt]), "max_new_tokens": 3, "suppress_tokens": [0]}
        assert_same_run(found := run(model, **options, cache_salt=salt), run(reference, **options))
        self.texts = [*self.texts[-5:], found.sequences[0].tolist()]

    def schedule(self, side):
        (model, reference), requests = self.pairs[side], [self.request(side) for _ in range(3)]
        scheduler, found = Scheduler(model), {}
        for prompt, salt in requests:
            scheduler.add(prompt, 1, cache_salt=salt, logprobs=True)
        while scheduler:
            found |= {request: new for request, new, _ in scheduler.step()}
        for number, (prompt, _) in enumerate(requests):
            expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max()
            assert_close(torch.tensor(found[number].logprobs[0]), expected)

    def hook(self, side):
        old = [handle.remove() for handle in self.hooks[side]]
        self.hooks[side] = (
            [] if old else [HOOKS["hook"](own.model.layers[0], self.gains[side]) for own in self.pairs[side]]
        )

    def steer(self, side):
        self.gains[side][0] = self.rng.choice([0.5, 2.0])

    def edit_attribute(self, side):
        scaling = self.rng.choice([0.25, 0.5])
        for model in self.pairs[side]:
            model.model.layers[1].self_attn.scaling = scaling

    def write_through_data(self, side):
        for model in self.pairs[side]:
            model.get_input_embeddings().weight.data[3:20].neg_()

    def fused_optimizer(self, side):
        for model in self.pairs[side] if self.rng.random() < 0.3 else ():
            weight = model.get_input_embeddings().weight
            weight.grad = torch.ones_like(weight) * (torch.arange(len(weight)) < 20)[:, None]
            torch.optim.Adam([weight], lr=0.2, fused=True).step()

    def flush(self, side):
        assert self.caches[side].flush()


@pytest.mark.filterwarnings(f"ignore:{NO_SHARING}")
@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@torch.no_grad()
def test_any_story_of_two_models_gives_a_fresh_stock_models_answers(family, seed, tmp_path):
    story = Story(family, seed, tmp_path)
    actions = [story.generate, story.schedule] * 4
    actions += [
        story.hook,
        story.steer,
        story.edit_attribute,
        story.write_through_data,
        story.fused_optimizer,
        story.flush,
    ]
    for _ in range(100):
        story.rng.choice(actions)(story.rng.randrange(2))
    assert all(prefixes.stats().hit_tokens for prefixes in story.caches)

"""`Scheduler`: the engine's continuous batching for a patched model."""

from typing import Any

import torch

from kvstore.engine.beams import Search
from kvstore.engine.checkpoints import reusable_tokens
from kvstore.engine.identity import PER_CALL, Identity
from kvstore.engine.plan import Plan
from kvstore.engine.pools import Pools, Store
from kvstore.engine.prefixes.text import Text
from kvstore.engine.requests import Request
from kvstore.engine.rows import Row, keep_states, release
from kvstore.engine.sampler import Sample
from kvstore.engine.scheduler import Engine
from kvstore.errors import CacheFullError, UnsupportedModelError, checked_int
from kvstore.files.sequence import export_sequence, import_sequence
from kvstore.hf import compat
from kvstore.hf.cache import PagedCache, checked_ids, compared, restart
from kvstore.hf.model.state import Patch, checked_salt, patch_of
from kvstore.hf.reuse.digests import MEDIA
from kvstore.hf.reuse.prefixes import Prompt
from kvstore.hf.serving.options import samplings
from kvstore.hf.step.attend import run_model
from kvstore.hf.step.graphs import has_graphs
from kvstore.hf.step.inputs import PREFILL_CHUNK_TOKENS
from kvstore.retrieval.prefill import cut_at


class PackedModel:
    """A patched model as the engine's `Model`."""

    def __init__(self, model: Any) -> None:
        self.given, self.patch, self.cache = model, patch_of(model), PagedCache(model)
        if self.patch.model.config.is_encoder_decoder:
            raise UnsupportedModelError("Scheduler needs a decoder-only model")
        self.runner, self.vocabulary = self.cache.runner, self.patch.layout.vocabulary
        self.runner.packed, self._selects = True, compat.takes_logits_to_keep(self.patch.model)
        self.options, self.prefix_cache, self._identity = (
            self.patch.options,
            self.patch.prefix_cache,
            self.patch.identity(),
        )

    def examine(self, whole: bool) -> Identity:
        patch = self.patch = self.patch if self.patch.active else patch_of(self.patch.model)
        if not self.runner.check_serves(patch):
            restart(self.cache, patch)
        self.options, identity = patch.options, patch.identity(whole=whole)
        self.prefix_cache = patch.prefix_cache if self.runner.store.pools.options is patch.options else None
        if PER_CALL in identity.adapters:  # PEFT's own wrapper has to apply these to each call
            raise UnsupportedModelError("Scheduler cannot give each request an adapter of its own")
        for name, config in getattr(self.given, "peft_config", {}).items():
            if config.is_prompt_learning:
                raise UnsupportedModelError("Scheduler cannot add the virtual tokens of a prompt-learning adapter")
            if getattr(config, "alora_invocation_tokens", None) and f"{name} x" in identity.adapters:
                raise UnsupportedModelError("Scheduler cannot apply an activated LoRA from its invocation tokens on")
        self._identity = identity
        return identity

    def has_graphs(self) -> bool:
        return has_graphs(self.patch, self._identity)

    def may_share(self, identity: Identity, salt: str | None) -> bool:
        return self.patch.may_share(identity, salt)

    def prefix_key(self, identity: Identity, salt: str | None) -> str | None:
        return self.patch.prefix_key(self.runner.store.pools, identity, salt)

    def forward(self, plan: Plan) -> torch.Tensor:
        model, wanted = self.patch.model, plan.batch.inputs.get("wanted")
        inputs: dict[str, Any] = {name: plan.tensors[name].to(model.device) for name in plan.batch.inputs}
        keep, (rows, slots) = inputs.pop("wanted", slice(len(plan.batch.rows))), inputs["input_ids"].shape
        if wanted is not None and self._selects and rows == 1:
            inputs["logits_to_keep"], keep = keep, slice(None)
        elif wanted is not None and self._selects and not ((wanted + 1) % slots).any():
            inputs["logits_to_keep"], keep = 1, keep // slots
        output = run_model(self.runner, lambda: model(**inputs, cache=self.cache, use_cache=True, return_dict=True))
        return output.logits.flatten(0, 1)[keep].float().contiguous()


class Scheduler(Engine):
    """Runs requests together. Each gets the tokens that it would get alone."""

    def __init__(
        self, model: Any, *, chunk_tokens: int = PREFILL_CHUNK_TOKENS, max_running: int = 256, frozen: bool = False
    ) -> None:
        """A step reads at most `chunk_tokens` tokens beside its decodes, for at most `max_running` requests.

        `frozen` promises that the model will not change, so that it is examined only now.
        """
        self._packed = PackedModel(model)
        super().__init__(self._packed, chunk_tokens, max_running, frozen)

    def add(
        self,
        token_ids: Any,
        max_new_tokens: int | None = None,
        *,
        cache: PagedCache | None = None,
        cache_salt: str | None = None,
        prompt_logprobs: int | None = None,
        **generation_options: Any,
    ) -> int:
        """Queue a whole prompt and return its number. It starts from what it shares with `cache`, which stays as it is.

        The options are `generate`'s, `seed`, `logprobs`, `top_logprobs`, `logit_bias`, `presence_penalty` and
        `frequency_penalty`. Under `num_return_sequences`, the further sequences have the following numbers.
        """
        options = {"max_new_tokens": max_new_tokens, **generation_options}
        return self.submit(self.requests(token_ids, cache, cache_salt, prompt_logprobs, None, options))

    def requests(
        self, token_ids: Any, cache: Any, salt: Any, scores_from: Any, prompt_end: int | None, options: dict[str, Any]
    ) -> list[Request]:
        """For kvstore's own use. Tokens from `prompt_end` on are read as decoding reads them."""
        patch, store = patch_of(self._packed.patch.model), self._packed.runner.store
        if (prompt := checked_ids(patch.model, token_ids, "token_ids")).ndim != 1:
            raise ValueError(f"token_ids has shape {list(prompt.shape)}, but it must be one list of ids")
        chosen, length = (
            samplings(patch.model, self._packed.vocabulary, prompt, options, scores_from is not None),
            len(prompt),
        )
        scores_from = length if scores_from is None else checked_int("prompt_logprobs", scores_from, 0, length)
        if patch.rope_limit is not None and chosen[0][0].max_length - 1 > patch.rope_limit:
            raise UnsupportedModelError(
                f"past {patch.rope_limit} tokens this model's rotary frequencies depend on the rest of the batch, and"
                f" the request may reach {chosen[0][0].max_length}"
            )
        for own in store.caches:
            if own.window is None and length > (own.sequences.max_blocks or length) * own.block_size:
                raise CacheFullError(f"the prompt has {length} tokens, but max_tokens is {own.max_tokens}")
        salt = checked_salt(salt, patch.model, options.get("generation_config"))
        most, prompt_end, sparse = max(scores_from - 1, 0), prompt_end or length, patch.options.sparse
        start = None if cache is None else _start_from(cache, patch, store.pools, prompt, most)
        # A cache's keys may be taken on trust, or be a sparse answer's, so equal ids do not make them equal.
        key = repr((salt, [table.blocks for table in start.tables] if start and start.length else None))
        shareable = prompt[: min(most, reusable_tokens(sparse, prompt_end))].numpy().copy()
        text, requests = Text(key, shareable, cut_at(sparse, 0, store.caches[0].block_size)), []
        for sampling, beams in chosen:
            search = Search(prompt.tolist(), sampling, beams, patch.model.device) if beams else None
            sample = Sample(prompt.tolist(), sampling, self._packed.vocabulary)
            requests.append(Request(sample, search, length, prompt_end, text, salt, start, scores_from))
        return requests


def _start_from(cache: Any, patch: Patch, pools: Pools, prompt: torch.Tensor, most: int) -> Row:
    """A checkpoint in `pools` of what `generate` would keep of `cache` for this prompt. The cache stays as it is."""
    if not isinstance(cache, PagedCache):
        raise TypeError(f"cache is a {type(cache).__name__}, but it must be a PagedCache")
    runner, spare = cache.runner, Store(pools, capped=False)
    runner.check_serves(patch)
    if len(runner.rows) > 1:
        raise ValueError(f"cache has {len(runner.rows)} rows, but a request starts from one")
    if runner.slots and MEDIA in runner.rows[0].digests:
        raise ValueError("cache holds images or other media, but a scheduled request is token ids alone")
    with patch.runtime.lock, runner.store.pools.lock, pools.lock:
        whole = Prompt.of(patch.model, prompt[None], {})
        reuse, kept = compared(runner, patch, whole, most, patch.identity(len(prompt))) if runner.slots else (None, 0)
        if not (reuse and kept) or pools.layout.placement != runner.store.pools.layout.placement:
            return Row.empty(spare)
        start = (forks := reuse.fork_rows(kept))[0].checkpoint()
        release(runner.store.pools, forks)
        if start.store.pools is pools:
            return start
        copied = Row(spare)  # the cache is from before the model was patched again
        vars(copied).update(vars(start), store=spare, tables=copied.tables)
        for owner, source, table in zip(spare.owners, start.store.owners, start.tables, strict=True):
            copied.tables.append(import_sequence(owner, export_sequence(source, table)))
        keep_states([copied], start.states())
        return copied

"""How one scheduled request turns logits into tokens, by the same rules as `generate`."""

from typing import Any

import numpy as np
import torch

from kvstore.errors import checked_bool, checked_int
from kvstore.hf import compat
from kvstore.hf.serving.logprobs import Tokens, score_tokens

_IMPOSSIBLE = -1e9  # the score by which transformers' beam search rules a beam out
_NEEDS_GENERATE = (
    "cache_implementation", "prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha", "dola_layers",
    "force_words_ids", "constraints", "token_healing", "return_dict_in_generate", "output_scores", "output_logits",
    "output_attentions", "output_hidden_states", "prefill_chunk_size",
)  # fmt: skip
_NOT_IN_CONFIG = (
    "seed", "logprobs", "top_logprobs", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "tokenizer"
)  # fmt: skip


def _top_count(model: Any, extras: dict[str, Any]) -> int | None:
    wanted = extras["logprobs"] is not None and checked_bool("logprobs", extras["logprobs"])
    if extras["top_logprobs"] is None:
        return 0 if wanted else None
    return checked_int("top_logprobs", extras["top_logprobs"], 0, model.config.get_text_config(decoder=True).vocab_size)


class Decoder:
    """Greedy search or sampling, on the model's device. `choose` does not wait for it; `accept` takes its report."""

    def __init__(self, model: Any, prompt: torch.Tensor, config: Any, extras: dict[str, Any]) -> None:
        self.config, self.prompt_length, self.finished = config, len(prompt), False
        self.tokens = [prompt.tolist()] * config.num_beams  # for each beam: the prompt, and what has been chosen since
        prompt = prompt.to(model.device)
        self.texts = prompt[None].repeat(config.num_beams, 1)  # the same on the device
        self.processors = compat.logits_processors(model, config, prompt, extras)
        self.criteria = compat.stopping_criteria(model, config, extras)
        self.top_count = _top_count(model, extras)  # None unless log-probabilities are wanted
        self.logprobs: torch.Tensor | None = None  # see `score_tokens`: of the tokens that are not yet reported
        if config.do_sample:  # a stream of its own keeps a request's samples apart from its neighbours
            seed = extras.get("seed")
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            self.generator = torch.Generator(model.device).manual_seed(checked_int("seed", seed, -(2**63), 2**64 - 1))

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Take `logits` [beams, vocabulary]. Report whether the request has ended, each beam's token, its parent."""
        raw = logits if self.top_count is None else logits.log_softmax(dim=-1)
        scores = self.processors(self.texts, logits)
        if self.config.do_sample:
            token = torch.multinomial(scores.softmax(dim=-1), 1, generator=self.generator)[0]
        else:
            token = scores.argmax(dim=-1)
        texts = torch.cat((self.texts, token[None]), dim=1)
        report = torch.cat((self.criteria(texts, None).long(), token, torch.zeros_like(token)))
        if self.top_count is not None:
            self.logprobs = score_tokens(raw, torch.zeros_like(token), token, self.top_count)
        self.texts = texts
        return report

    def accept(self, report: list[int]) -> tuple[list[int], Tokens]:
        """Return the beam that each beam continues, and the tokens that are now final."""
        self.finished = bool(report[0])
        self.tokens[0].append(report[1])
        return [0], Tokens(report[1:2], self.logprobs)


class BeamDecoder(Decoder):
    """Beam search, whose tokens are final only at its end."""

    def __init__(self, model: Any, prompt: torch.Tensor, config: Any, extras: dict[str, Any]) -> None:
        super().__init__(model, prompt, config, extras)
        self.scores = torch.tensor([0.0] + [_IMPOSSIBLE] * (config.num_beams - 1), device="cpu").to(model.device)
        self.ended: list[tuple[float, Tokens]] = []  # best first

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        config, beams = self.config, self.config.num_beams
        raw = logits.log_softmax(dim=-1)
        totals = (self.processors(self.texts, raw.clone()) + self.scores[:, None]).flatten()
        count = max(2, 1 + compat.stop_token_count(config)) * beams  # leaves `beams` running if every beam may stop
        if config.do_sample:
            picks = torch.multinomial(totals.softmax(dim=-1), count, generator=self.generator)
            picks = picks[totals[picks].argsort(descending=True)]
        else:
            picks = totals.topk(count).indices
        parents, scores = picks // logits.shape[1], totals[picks]
        texts = torch.cat((self.texts[parents], picks[:, None] % logits.shape[1]), dim=1)
        stopped = self.criteria(texts, None)
        new, logprobs = texts.shape[1] - self.prompt_length, None
        if self.top_count is not None:
            latest = score_tokens(raw, parents, texts[:, -1], self.top_count)[:, None]
            logprobs = latest if self.logprobs is None else torch.cat((self.logprobs[parents], latest), dim=1)
        for rank in stopped[:beams].nonzero()[:, 0].tolist():
            score = float(scores[rank] / new**config.length_penalty)
            ids = texts[rank, self.prompt_length :].tolist()
            self.ended.append((score, Tokens(ids, None if logprobs is None else logprobs[rank])))
        self.ended = sorted(self.ended, key=lambda entry: -entry[0])[:beams]
        self.scores, running = (scores + stopped * _IMPOSSIBLE).topk(beams)
        self.texts, self.logprobs = texts[running], None if logprobs is None else logprobs[running]
        finished = bool(stopped.all()) or (len(self.ended) == beams and not self._may_improve(new))
        return torch.cat((parents.new_full([1], finished), self.texts[:, -1], parents[running]))

    def accept(self, report: list[int]) -> tuple[list[int], Tokens]:
        self.finished, tokens, parents = bool(report[0]), report[1 : -len(self.tokens)], report[-len(self.tokens) :]
        self.tokens = [self.tokens[parent] + [token] for parent, token in zip(parents, tokens, strict=True)]
        return parents, self.ended[0][1] if self.finished else Tokens()

    def _may_improve(self, new: int) -> bool:
        config = self.config
        if config.early_stopping is True:
            return False
        if config.early_stopping == "never" and config.length_penalty > 0:
            new = config.max_length - self.prompt_length
        return float(self.scores[0] / new**config.length_penalty) > self.ended[-1][0]


def make_decoder(model: Any, prompt: torch.Tensor, options: dict[str, Any]) -> Decoder:
    """Check `generate`'s `options`, fill in the model's defaults, and return the decoder that they ask for."""
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    extras = {name: options.pop(name, None) for name in _NOT_IN_CONFIG}
    if options.get("max_new_tokens") is not None:
        checked_int("max_new_tokens", options["max_new_tokens"], 1)
    given = options.pop("generation_config", None)
    config, unknown = compat.generation_config(model, given, options)
    refused = [name for name in _NEEDS_GENERATE if getattr(config, name, None)]
    refused += [
        name
        for name in ("num_return_sequences", "num_beam_groups", "guidance_scale")
        if getattr(config, name, None) not in (None, 1)
    ]
    if refused or unknown:
        raise ValueError(f"{(refused or list(unknown))[0]} is not an option of a scheduled request")
    if config.max_new_tokens is not None:
        config.max_length = len(prompt) + config.max_new_tokens
    elif "max_length" not in options and getattr(given, "max_length", None) is None:
        raise ValueError("a request needs max_new_tokens")
    if config.max_length <= len(prompt):
        raise ValueError(f"max_length is {config.max_length}, but the prompt already has {len(prompt)} tokens")
    try:
        decoder = (BeamDecoder if config.num_beams > 1 else Decoder)(model, prompt, config, extras)
        # transformers' own processors check the ids in their options only when they first meet scores.
        scores = torch.zeros(
            config.num_beams, model.config.get_text_config(decoder=True).vocab_size, device=model.device
        )
        compat.logits_processors(model, config, decoder.texts[0], {})(decoder.texts, scores)
    except (IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the options {', '.join(options)} do not fit this model: {error}") from error
    return decoder

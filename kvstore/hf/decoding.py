"""How one scheduled request turns logits into tokens, by the same rules as `generate`."""

from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteriaList

_IMPOSSIBLE = -1e9  # the score by which transformers' beam search rules a beam out
_NEEDS_GENERATE = (
    "cache_implementation", "prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha", "dola_layers",
    "force_words_ids", "constraints", "token_healing", "return_dict_in_generate", "output_scores", "output_logits",
    "output_attentions", "output_hidden_states", "prefill_chunk_size",
)  # fmt: skip


class Decoder:
    """Greedy search or sampling. `texts` [beams, tokens] holds the prompt and what has been chosen since."""

    def __init__(self, model: Any, prompt: torch.Tensor, config: Any, extras: dict[str, Any]) -> None:
        self.config, self.prompt_length = config, len(prompt)
        self.texts = prompt[None].repeat(config.num_beams, 1)
        self.finished = False
        device = torch.device("cpu")
        self.processors = model._get_logits_processor(
            config,
            input_ids_seq_length=len(prompt),
            encoder_input_ids=prompt[None],
            prefix_allowed_tokens_fn=extras.get("prefix_allowed_tokens_fn"),
            logits_processor=extras.get("logits_processor"),
            device=device,
        )
        criteria = extras.get("stopping_criteria") or StoppingCriteriaList()
        self.criteria = model._get_stopping_criteria(config, criteria, extras.get("tokenizer"))
        # A stream of its own keeps a request's samples apart from its neighbours and from preemption.
        self.generator = torch.Generator()
        if config.do_sample:
            seed = extras.get("seed")
            self.generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)

    def advance(self, logits: torch.Tensor) -> tuple[list[int], list[int]]:
        """Take `logits` [beams, vocabulary]; return the beam that each beam continues, and the tokens now final."""
        scores = self.processors(self.texts, logits)
        if self.config.do_sample:
            token = torch.multinomial(scores.softmax(dim=-1), 1, generator=self.generator)
        else:
            token = scores.argmax(dim=-1, keepdim=True)
        texts = torch.cat((self.texts, token), dim=1)
        self.texts, self.finished = texts, bool(self.criteria(texts, None))
        return [0], [int(token)]


class BeamDecoder(Decoder):
    """Beam search, whose tokens are final only at its end."""

    def __init__(self, model: Any, prompt: torch.Tensor, config: Any, extras: dict[str, Any]) -> None:
        super().__init__(model, prompt, config, extras)
        self.scores = torch.tensor([0.0] + [_IMPOSSIBLE] * (config.num_beams - 1), device="cpu")
        self.ended: list[tuple[float, list[int]]] = []  # best first

    def advance(self, logits: torch.Tensor) -> tuple[list[int], list[int]]:
        config, beams = self.config, self.config.num_beams
        totals = (self.processors(self.texts, logits.log_softmax(dim=-1)) + self.scores[:, None]).flatten()
        stop_tokens = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
        count = max(2, 1 + stop_tokens) * beams  # enough to leave `beams` running if every beam may stop
        if config.do_sample:
            picks = torch.multinomial(totals.softmax(dim=-1), count, generator=self.generator)
            picks = picks[totals[picks].argsort(descending=True)]
        else:
            picks = totals.topk(count).indices
        parents, scores = picks // logits.shape[1], totals[picks]
        texts = torch.cat((self.texts[parents], picks[:, None] % logits.shape[1]), dim=1)
        stopped = self.criteria(texts, None)
        new = texts.shape[1] - self.prompt_length
        for rank in stopped[:beams].nonzero()[:, 0].tolist():
            score = float(scores[rank] / new**config.length_penalty)
            self.ended.append((score, texts[rank, self.prompt_length :].tolist()))
        self.ended = sorted(self.ended, key=lambda entry: -entry[0])[:beams]
        self.scores, running = (scores + stopped * _IMPOSSIBLE).topk(beams)
        self.texts = texts[running]
        self.finished = bool(stopped.all()) or (len(self.ended) == beams and not self._may_improve(new))
        return parents[running].tolist(), self.ended[0][1] if self.finished else []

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
    names = ("seed", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "tokenizer")
    extras = {name: options.pop(name, None) for name in names}
    given = options.pop("generation_config", None)
    config, unknown = model._prepare_generation_config(given, **options)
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
    model._prepare_special_tokens(config, True, device="cpu")
    return (BeamDecoder if config.num_beams > 1 else Decoder)(model, prompt, config, extras)

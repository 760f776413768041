"""The path that all generating routes share: from a body to the jobs of its choices, each with its reader."""

import re
import secrets
from typing import Any

from kvstore.errors import LONGEST_SEQUENCE
from kvstore.server.bodies import Body, CompletionBody, ConversationBody, SamplingFields, Tool
from kvstore.server.choices import CALL_FORMATS, JSON_CALLS, THOUGHTS, ChoiceReader
from kvstore.server.errors import ApiError
from kvstore.server.grammars import CALL, END_CALL, END_THINK, THINK, Guide, Vocabulary
from kvstore.server.templates import ChatTemplate, tool_schemas
from kvstore.server.text import StopFinder, TextStream
from kvstore.server.worker import Job

MOST_SCORES = 2**20  # log-probabilities of one request's prompts, each of which takes 500 bytes on its way out
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature overflows
_ONLY_FOR_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between choices, so that neighbouring seeds share none


class ServedModel:
    def __init__(self, name: str, model: Any, tokenizer: Any, processor: Any, positions: int | None) -> None:
        """`positions` is the most tokens of a prompt with its answer, or None if there is no limit."""
        self.name, self.takes_images = name, processor is not None
        self._tokenizer, self._defaults = tokenizer, model.generation_config
        self._positions = positions or LONGEST_SEQUENCE
        self._template = ChatTemplate(tokenizer, processor)
        self._some_word = tokenizer.encode("a", add_special_tokens=False)
        ends = self._defaults.eos_token_id
        end_ids = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        self.vocabulary = Vocabulary(tokenizer, model.config.get_text_config(decoder=True).vocab_size, sorted(end_ids))
        self._hidden_ids = frozenset(
            number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in (CALL, END_CALL, THINK, END_THINK)
        )
        source = self._template.source if CALL in self._template.source else ""
        self._calls = next((field for sign, field in CALL_FORMATS.items() if re.search(sign, source)), None)

    def prepare(self, body: Body) -> list[ChoiceReader]:
        """Any thread may call it. Raises `ApiError` for what cannot be answered as it was asked."""
        if body.model not in (None, self.name):
            raise ApiError(f"model: this server has only {self.name!r}", "model", 404, "model_not_found")
        if isinstance(body, ConversationBody):
            return self._conversation(body)
        assert isinstance(body, CompletionBody)
        readers: list[ChoiceReader] = []
        scores = 0
        for prompt in body.prompt:
            ids = self._tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
            jobs = self._jobs(body, ids)
            echo = None if not body.echo else prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)
            for job in jobs:
                if body.echo and body.logprobs is not None:
                    job.options["prompt_logprobs"] = 0
                    scores += len(ids) * (body.logprobs + 1)
                text = TextStream(self._tokenizer, self._some_word, continues=True)
                readers.append(ChoiceReader(len(readers), job, text, StopFinder(body.stop), echo))
        if scores > MOST_SCORES:
            raise ApiError(f"echo: that is {scores:,} log-probabilities, but a request gets {MOST_SCORES:,}", "echo")
        return readers

    def _conversation(self, body: ConversationBody) -> list[ChoiceReader]:
        choice, own_template = body.tool_choice, getattr(self._tokenizer, "response_template", None)
        tools = [] if choice.type == "none" else body.tools
        if tools and self._calls is None and "tool_calls" not in (own_template or {}).get("fields", ()):
            raise ApiError("tools: this model's tokenizer has no format for tool calls that the server knows", "tools")
        ids, media = self._template.inputs(body, tools)
        jobs = self._jobs(body, ids, media)
        thinking = None
        if END_THINK in self._template.source:
            thinking = self._tokenizer.decode(ids[-len(THINK) - 4 :]).rstrip().endswith(THINK)
        matcher = self._matcher(body, tools, thinking)
        if own_template and matcher is None:
            fields = {name: each for name, each in own_template["fields"].items() if tools or name != "tool_calls"}
            template, prefix, hidden = own_template | {"fields": fields}, ids, frozenset[int]()
        else:  # a grammar writes the tags and JSON, whatever the model's own format
            fields = {"tool_calls": JSON_CALLS if matcher else self._calls} if tools else {}
            fields |= {} if thinking is None else {"reasoning_content": THOUGHTS}
            template = fields and {"start_anchor_pattern": "^", "fields": {"content": {}, **fields}}
            prefix, hidden = self._tokenizer.encode(THINK * bool(thinking), add_special_tokens=False), self._hidden_ids
        readers = []
        for index, job in enumerate(jobs):
            text = TextStream(self._tokenizer, self._some_word, continues=False)
            reader = ChoiceReader(index, job, text, StopFinder(body.stop))
            reader.one_call = choice.type == "function" or not body.parallel_tool_calls
            if template:
                options = {"prefix": prefix, "tools": tool_schemas(tools), "token_ids": True}
                reader.parse_with(self._tokenizer.get_response_parser(template, **options), hidden)
            if matcher is not None:
                reader.guide = guide = Guide(matcher, len(ids))
                job.options |= {"logits_processor": [guide], "stopping_criteria": [guide.is_complete]}
            readers.append(reader)
        return readers

    def _matcher(self, body: ConversationBody, tools: list[Tool], thinking: bool | None) -> Any:
        """None if the answer may be any text."""
        choice, (param, wanted) = body.tool_choice, body.output_format()
        forced, schema = choice.type in ("required", "function"), None if wanted.type == "text" else wanted.shape
        if choice.type == "function":
            tools = [tool for tool in tools if tool.name == choice.name]
        if forced and not tools:
            raise ApiError("tool_choice asks for a tool that is not among the tools", "tool_choice")
        if not forced and schema is None and not any(tool.strict for tool in tools):
            return None
        if tools and not forced and self._calls is None:
            raise ApiError("tools: this model cannot choose among strict tools, or between tools and JSON", "tools")
        if body.generation_config.num_beams > 1:
            raise ApiError("generation_config: beams cannot follow a schema", "generation_config")
        return self.vocabulary.matcher(schema, tools, forced, thinking, "tools" if forced or schema is None else param)

    def _jobs(self, body: Body, ids: list[int], media: Any = None) -> list[Job]:
        config, param, top = body.generation_config, body.prompt_field, body.top_count()
        if not ids:
            raise ApiError(f"{param} has no tokens", param)
        named = {
            "logit_bias": body.logit_bias,
            "generation_config": (config.eos_token_id or []) + (config.suppress_tokens or []),
        }
        for name, tokens in {param: ids, **named}.items():
            if (largest := max(tokens, default=0)) >= self.vocabulary.size:
                raise ApiError(f"{name} has the token {largest}, but the model has {self.vocabulary.size}", name)
        limit = self._defaults.max_new_tokens if body.token_limit() is None else body.token_limit()
        if (room := self._positions - len(ids)) < (limit != 0):
            message = f"the prompt has {len(ids)} tokens, but the model takes {self._positions} with its answer"
            raise ApiError(message, param, code="context_length_exceeded")
        options = {
            "num_return_sequences": 1,  # each choice is a job, with its own seed and grammar
            "do_sample": bool(self._defaults.do_sample),
            "top_k": self._defaults.top_k or 0,  # transformers would keep only the 50 likeliest
            "eos_token_id": self.vocabulary.end_ids or None,
            **config.model_dump(exclude_none=True),
            **body.model_dump(include=set(SamplingFields.model_fields), exclude_none=True),
            **body.model_dump(include={"presence_penalty", "frequency_penalty", "logit_bias", "cache_salt"}),
            "max_new_tokens": room if limit is None else min(limit, room),
        }
        if "temperature" in options and (body.temperature is not None or config.do_sample is not False):
            options["do_sample"] = options["temperature"] >= _GREEDY_BELOW
        options["top_k"] = max(options["top_k"], 0)
        if not options["do_sample"]:
            options = {name: value for name, value in options.items() if name not in _ONLY_FOR_SAMPLING}
        if top is not None:
            self.vocabulary.spell(0)  # the first call takes a second, which the event loop must not spend
            options |= {"top_logprobs": min(top, self.vocabulary.size)}
        if limit == 0:  # the scheduler takes that only from a request that scores its prompt
            options["prompt_logprobs"] = len(ids)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        return [Job(ids, options | {"seed": (seed + at * _SEED_STRIDE) % 2**63}, media) for at in range(body.n)]

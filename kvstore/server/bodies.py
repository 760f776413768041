"""The request bodies of the three generating routes. A field that is not declared here is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, Strict, ValidationError, model_validator

from kvstore.server.errors import ApiError

MOST_CHOICES = 128
Element = TypeVar("Element")
Items = Annotated[list[Element], Field(fail_fast=True)]  # or a long list of bad items makes an error of each
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]


def _from_text(convert: Any) -> BeforeValidator:
    """For a field that has a string as its short form."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


class Fields(BaseModel, extra="forbid", strict=True):
    """A null is a field left out."""

    harmless: ClassVar[tuple[str, ...]] = ()  # ignored, since they cannot change an answer
    nested: ClassVar[str | None] = None  # chat puts some fields under this key, and responses beside it

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(given.get(cls.nested), dict):
            given = {**given, **given[cls.nested], cls.nested: None}
        return {name: value for name, value in given.items() if value is not None and name not in cls.harmless}


class ContentPart(Fields):
    harmless, nested = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint"), "image_url"
    type: Literal["text", "input_text", "output_text", "reasoning_text", "image_url", "input_image"]
    text: str | None = None
    url: str | None = Field(default=None, min_length=1, validation_alias=AliasChoices("url", "image_url"))
    detail: Literal["auto", "high"] = "auto"

    @model_validator(mode="after")
    def _is_whole(self) -> "ContentPart":
        if (self.text is not None, self.url is not None) != ("text" in self.type, "image" in self.type):
            raise ValueError("a text part has text alone, and an image part an image_url alone")
        return self


Parts = Annotated[Items[ContentPart], _from_text(lambda text: [{"type": "text", "text": text}])]


class ToolCall(Fields):
    harmless, nested = ("index", "parsed_arguments"), "function"
    type: Literal["function"] = "function"
    id: str = ""
    name: str
    arguments: Annotated[dict[str, Any], _from_text(lambda text: pydantic_core.from_json(text or "{}"))]


class Message(Fields):
    harmless = ("annotations", "parsed")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field(default=[])
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field(default=[])
    tool_call_id: str | None = None


class InputItem(Fields):
    """An entry of a response's `input`."""

    harmless = ("id", "status", "phase", "summary", "parsed_arguments")
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str | None = None
    content: Parts = Field(default=[], validation_alias=AliasChoices("content", "output"))
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class Tool(Fields):
    nested = "function"
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(Fields):
    nested = "function"
    type: Literal["auto", "none", "required", "function"]
    name: str | None = None


class OutputFormat(Fields):
    harmless, nested = ("name",), "json_schema"
    type: Literal["text", "json_object", "json_schema"] = "text"
    shape: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    description: str | None = None  # like the schema, it does not enter the prompt
    strict: bool = True  # a schema is enforced either way


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class SamplingFields(Fields):
    """Options of the scheduler that a body may give by themselves, or in `generation_config`."""

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: Share | None = None
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: Share | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)


class GenerationOptions(SamplingFields):
    harmless = ("transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache")
    do_sample: bool | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    typical_p: float | None = Field(default=None, gt=0, le=1)
    no_repeat_ngram_size: int | None = Field(default=None, ge=0, le=64)
    num_beams: int = Field(default=1, ge=1, le=8)
    length_penalty: float | None = Field(default=None, ge=-10, le=10)
    suppress_tokens: Items[Count] | None = None
    eos_token_id: Annotated[Items[Count], BeforeValidator(lambda ids: [ids] if type(ids) is int else ids)] | None = None


class Body(SamplingFields):
    """What the three routes share."""

    harmless = (
        "user", "metadata", "store", "safety_identifier", "service_tier", "prediction", "prompt_cache_key",
        "prompt_cache_options", "prompt_cache_retention",
    )  # fmt: skip
    prompt_field: ClassVar[str]
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[Items[StopString], Field(max_length=16), _from_text(lambda text: [text])] = Field(default=[])
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[Count, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = Field(default={})
    cache_salt: str | None = None
    generation_config: Annotated[GenerationOptions, _from_text(pydantic_core.from_json)] = GenerationOptions()

    def token_limit(self) -> int | None:
        return self.generation_config.max_new_tokens if self.max_tokens is None else self.max_tokens

    def top_count(self) -> int | None:
        """How many alternatives each token reports. None if no log-probabilities are wanted."""
        raise NotImplementedError

    def choice_count(self) -> int:
        return self.n

    def image_urls(self) -> list[str]:
        return []


def _prompt_list(given: Any) -> Any:
    return [given] if isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int) else given


class CompletionBody(Body):
    prompt_field = "prompt"
    prompt: Annotated[Items[str | Items[Count]], Field(min_length=1), BeforeValidator(_prompt_list)]
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def top_count(self) -> int | None:
        return self.logprobs

    def choice_count(self) -> int:
        return self.n * len(self.prompt)


class ConversationBody(Body):
    tools: Items[Tool] = Field(default=[])
    tool_choice: Annotated[ToolChoice, _from_text(lambda text: {"type": text})] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    top_logprobs: TopCount | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def conversation(self) -> list[Message]:
        raise NotImplementedError

    def image_urls(self) -> list[str]:
        return [part.url for message in self.conversation() for part in message.content if part.url]

    def output_format(self) -> tuple[str, OutputFormat]:
        """With the name of its field, as `effort` has too."""
        raise NotImplementedError

    def effort(self) -> tuple[str, str | None]:
        raise NotImplementedError


class ChatBody(ConversationBody):
    prompt_field = "messages"
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    response_format: OutputFormat = OutputFormat()
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = Field(default=[])

    def token_limit(self) -> int | None:
        return super().token_limit() if self.max_completion_tokens is None else self.max_completion_tokens

    def top_count(self) -> int | None:
        return self.top_logprobs or (0 if self.logprobs else None)

    def conversation(self) -> list[Message]:
        return self.messages

    def output_format(self) -> tuple[str, OutputFormat]:
        return "response_format", self.response_format

    def effort(self) -> tuple[str, str | None]:
        return "reasoning_effort", self.reasoning_effort


class TextOptions(Fields):
    format: OutputFormat = OutputFormat()


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponseBody(ConversationBody):
    prompt_field = "input"
    input: Annotated[
        Items[InputItem], Field(min_length=1), _from_text(lambda text: [{"role": "user", "content": text}])
    ]
    instructions: str | None = None
    max_tokens: Count | None = Field(default=None, alias="max_output_tokens")
    n: Literal[1] = 1
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default=[])
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    def top_count(self) -> int | None:
        return self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None)

    def conversation(self) -> list[Message]:
        """The reasoning, the text and the calls of one turn are items apart, but one message."""
        turns: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            role = {"message": item.role, "function_call_output": "tool"}.get(item.type, "assistant")
            last = turns[-1] if turns else {}
            if not (
                role == last.get("role") == "assistant" and (item.type == "function_call" or "content" not in last)
            ):
                turns.append(last := {"role": role})
            if item.type == "function_call":
                call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
                last.setdefault("tool_calls", []).append(call)
            elif item.type == "reasoning":
                last["reasoning_content"] = "".join(part.text or "" for part in item.content)
            else:
                last |= {"content": item.content, "tool_call_id": item.call_id}
        return [validated(Message, turn, "input") for turn in turns]

    def output_format(self) -> tuple[str, OutputFormat]:
        return "text", self.text.format

    def effort(self) -> tuple[str, str | None]:
        return "reasoning", self.reasoning.effort


Kind = TypeVar("Kind", bound=Fields)


def validated(kind: type[Kind], given: Any, *path: str) -> Kind:
    """`path` leads from the body to `given`."""
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        error = failure.errors(include_url=False, include_input=False)[0]
        steps = [*path, *map(str, error["loc"])]
        reason = "this server does not support it" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(f"{'.'.join(steps) or 'the body'}: {reason}", steps[0] if steps else None) from None

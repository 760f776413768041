"""From a conversation to the model's inputs, through its chat template."""

import base64
import contextlib
import inspect
import io
import re
from typing import Any

import jinja2
import jinja2.meta
import transformers

from kvstore.server.bodies import ConversationBody, Message, Tool
from kvstore.server.errors import ApiError

MOST_IMAGES, MOST_PIXELS = 32, 50_000_000  # of one request: a small file can unpack to any size
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # pillow hands some others to outside programs
_MARK = "kvstore{}mark"  # stands in for a text, to see whether the template writes it
# Arguments of `apply_chat_template`, which would reach it and not the template. One of them replaces the template.
_RESERVED = {"messages", "conversations"}.union(
    *(inspect.signature(owner.apply_chat_template).parameters
      for owner in (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin))
) - {"documents"}  # fmt: skip


def tool_schemas(tools: list[Tool]) -> list[dict[str, Any]]:
    fields = {"name", "description", "parameters"}
    return [{"type": "function", "function": tool.model_dump(include=fields, exclude_none=True)} for tool in tools]


def _images(urls: list[str], param: str) -> list[Any]:
    import PIL.Image
    import PIL.ImageOps

    if len(urls) > MOST_IMAGES:
        raise ApiError(f"{param} has {len(urls)} images, but a request may have {MOST_IMAGES}", param)
    if not all(re.match(r"data:[^,]*;base64,", url) for url in urls):
        raise ApiError("an image must be a data: URL in base64: the server fetches no URL and opens no file", param)
    try:
        files = [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls]
        images = [PIL.Image.open(file, formats=_IMAGE_FORMATS) for file in files]
        if sum(image.width * image.height for image in images) > MOST_PIXELS:
            raise ValueError(f"a request may have {MOST_PIXELS:,} pixels")
        return [PIL.ImageOps.exif_transpose(image).convert("RGB") for image in images]
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ApiError(f"an image cannot be read as one of {', '.join(_IMAGE_FORMATS)}: {error}", param) from None


class ChatTemplate:
    """`processor` is None unless the model takes images, and its libraries are there."""

    def __init__(self, tokenizer: Any, processor: Any) -> None:
        self._tokenizer, self._processor = tokenizer, processor
        given = tokenizer.chat_template or ""
        self.source = "".join(given.values()) if isinstance(given, dict) else given
        plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", self.source)  # transformers' own tag
        self._variables: set[str] = set()
        with contextlib.suppress(jinja2.TemplateError):  # its model still completes text
            syntax = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
            self._variables = jinja2.meta.find_undeclared_variables(syntax)
        # Many templates for images take no plain string.
        self._needs_parts = not self._writes(_MARK) and self._writes([{"type": "text", "text": _MARK}])

    def _writes(self, content: Any) -> bool:
        try:
            return _MARK in self._text([{"role": "user", "content": content}], {})
        except Exception:  # a template may raise anything
            return False

    def _text(self, chat: list[dict[str, Any]], options: dict[str, Any]) -> str:
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options))

    def _entry(self, message: Message, images: list[Any], mark: str | None = None) -> dict[str, Any]:
        """Takes the message's images from the end of `images`."""
        entry = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        parts: list[dict[str, Any]] = [
            {"type": "image", "image": images.pop()} if part.url else {"type": "text", "text": mark or part.text}
            for part in message.content
        ]
        as_parts = self._needs_parts or any(part.url for part in message.content)
        entry["content"] = parts if as_parts else "\n".join(part["text"] for part in parts)
        if calls := message.tool_calls:
            entry["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        return {"role": "system" if message.role == "developer" else message.role, **entry}

    def _options(self, body: ConversationBody, tools: list[Tool]) -> dict[str, Any]:
        if reserved := sorted(_RESERVED & body.chat_template_kwargs.keys()):
            raise ApiError(f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        options = {name: value for name, value in body.chat_template_kwargs.items() if name in self._variables}
        param, effort = body.effort()
        if effort is not None:
            if "reasoning_effort" not in self._variables:
                raise ApiError(f"{param}: this model's chat template has no reasoning effort", param)
            options["reasoning_effort"] = effort
        return options | {"tools": tool_schemas(tools) or None}

    def _check_places(self, messages: list[Message], options: dict[str, Any], param: str) -> None:
        """A template skips what it does not know. It may shorten earlier answers on purpose."""
        chat = [self._entry(each, [""] * len(each.content), _MARK.format(at)) for at, each in enumerate(messages)]
        tools = tool_schemas(
            [Tool(type="function", name=_MARK.format(""), description="", parameters={"properties": {}})]
        )
        marks = set(
            re.findall(_MARK.format(r"(\d*)"), self._text(chat, options | {"tools": options["tools"] and tools}))
        )
        if options["tools"] and "" not in marks:
            raise ApiError("tools: this model's chat template has no place for them", "tools")
        for at, message in enumerate(messages):
            if message.role != "assistant" and any(part.text for part in message.content) and str(at) not in marks:
                raise ApiError(f"this model's chat template has no place for message {at}, a {message.role}'s", param)

    def inputs(self, body: ConversationBody, tools: list[Tool]) -> tuple[list[int], dict[str, Any]]:
        """The prompt's token ids, and for one with images all of `generate`'s inputs."""
        messages, param, options = body.conversation(), body.prompt_field, self._options(body, tools)
        if not self.source:
            raise ApiError("this model has no chat template: use /v1/completions", param)
        if (urls := body.image_urls()) and self._processor is None:
            raise ApiError("this model takes no images, or the server lacks the libraries for them", param)
        images = _images(urls, param)[::-1] if urls else []
        chat = [self._entry(message, images) for message in messages]
        # Control tokens that a client spells out stay text.
        encode = {"tokenize": True, "return_dict": True, "add_generation_prompt": True, "sanitize_control_tokens": True}
        try:
            self._check_places(messages, options, param)
            if not urls:
                return self._tokenizer.apply_chat_template(chat, **encode, **options)["input_ids"], {}
            media = self._processor.apply_chat_template(
                chat, return_tensors="pt", processor_kwargs={"add_special_tokens": False}, **encode, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"this model's chat template refuses the {param}: {error}", param) from None
        return media["input_ids"][0].tolist(), media

"""Tiny models in folders, with tokenizers and chat templates of the kinds that the server meets."""

import tokenizers
import torch
import transformers

from tests.hf.models import build

POSITIONS = 512
ROLE, END, TAGS = "<|role|>", "<|end|>", ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_TURNS = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|role|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}CALLS<|end|>{% endfor %}<|role|>assistant\n"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
_THINKING = "{# </think> #}{% if enable_thinking %}<think>\n{% endif %}{{ reasoning_effort }}"
_EACH_CALL = "{% for c in m.tool_calls or [] %}<tool_call>CALL</tool_call>{% endfor %}"
_JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_XML_CALL = "<function={{ c.function.name }}>{{ c.function.arguments | tojson }}</function>"
JSON_TOOLS = _TOOLS + _TURNS.replace("CALLS", _EACH_CALL.replace(">CALL<", f">{_JSON_CALL}<")) + _THINKING
PAIRED_TOOLS = JSON_TOOLS.replace(_JSON_CALL, "{{ c.function.name }}<arg_key>")
XML_TOOLS = JSON_TOOLS.replace(_JSON_CALL, _XML_CALL)


def byte_tokenizer(template=JSON_TOOLS, **more):
    """A token for each byte, the printable ASCII characters first, and then the control tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([ROLE, END])
    core.add_tokens(TAGS)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token=END, **more)


def sentencepiece_tokenizer():
    """As Llama 2's: it drops a text's first space, and spells rare characters in bytes."""
    pieces = ["<unk>", "▁", "a", "▁a", "b", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {text: id for id, text in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    core, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template="{{ messages[0].content }}")


def save(folder, tokenizer=None, family="llama", **settings):
    """With the byte tokenizer, its greedy answers are printable ASCII and never end."""
    tokenizer = tokenizer or byte_tokenizer()
    settings = {"max_position_embeddings": POSITIONS, "bos_token_id": None, "pad_token_id": None} | settings
    model = build(family, vocab_size=len(tokenizer), **settings)
    with torch.no_grad():
        model.get_output_embeddings().weight[94:] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_vision(folder):
    """Gemma 3, whose processor needs pillow alone."""
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<img>"}
    tokenizer = byte_tokenizer(None, extra_special_tokens=marks, pad_token=END)
    text = build("gemma3_text", vocab_size=len(tokenizer), sliding_window=64, bos_token_id=None).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        model.model.multi_modal_projector.mm_input_projection_weight.normal_()  # or every image would look alike
        model.lm_head.weight[94:] = 0
    model.save_pretrained(folder)
    template = "{% for m in messages %}{% for c in m.content %}{{ c.text or '<boi>' }}{% endfor %}{% endfor %}"
    images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4).save_pretrained(folder)
    return folder

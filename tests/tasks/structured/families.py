"""Chat templates, written for these tests, in the format of each family's tool calls."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from ..reciting import sentencepiece

# Tokens that span the parts of JSON, as a trained tokenizer's do.
MERGED = '{"', '":', '",', ' "', '"}', "}}", "na", "name", "tr", "true", " true", "ci", "city"
CALLS = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"


def chatml(call, opening=""):
    return (
        "{% if tools %}<|im_start|>system\nTools:{% for t in tools %} {{ t | tojson }}{% endfor %}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        f"{CALLS}{{{{ '' if loop.first else '\\n' }}}}<tool_call>\n{call}\n</tool_call>{{% endfor %}}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        f"{{% if enable_thinking is false %}}<think>\n\n</think>\n\n{{% endif %}}{opening}{{% endif %}}"
    )


HERMES = chatml('{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}')
QWEN_XML = chatml(
    "<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
)
LLAMA = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t | tojson(indent=4) }}{% endfor %}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
    f'{CALLS}{{"name": "{{{{ f.name }}}}", "parameters": {{{{ f.arguments | tojson }}}}}}{{% endfor %}}'
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
    "[TOOL_RESULTS] {{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]{% elif m.tool_calls %}[TOOL_CALLS] ["
    f'{CALLS}{{{{ (f | tojson)[:-1] }}}}, "id": "{{{{ call.id }}}}"}}{{{{ "" if loop.last else ", " }}}}{{% endfor %}}]'
    "{{ eos_token }}{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
GEMMA = (
    '{% macro show(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for key, value in x | dictsort %}{{ key }}:{{ show(value) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif x is sequence %}[{% for y in x %}{{ show(y) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}{{ bos_token }}"
    "{% for t in tools or [] %}<|tool>{{ show(t.function) }}<tool|>{% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n"
    f"{CALLS}<|tool_call>call:{{{{ f.name }}}}{{{{ show(f.arguments) }}}}<tool_call|>{{% endfor %}}"
    "{{ m.content }}<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
)
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@dataclass
class Family:
    template: str | dict
    stops: list
    special: str
    added: list = field(default_factory=list)
    is_sentencepiece: bool = False

    def tokenizer(self):
        special = [*self.stops, *self.special.split()]
        if self.is_sentencepiece:
            return sentencepiece("▁a", special=special, added=self.added, template=self.template)
        pieces, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
        for piece in (each.replace(" ", "Ġ") for each in MERGED):
            if len(piece) == 4 and piece[2:] not in pieces:
                pieces.append(piece[2:]), merges.append(tuple(piece[2:]))
            cut = next(at for at in range(1, len(piece)) if piece[:at] in pieces and piece[at:] in pieces)
            pieces.append(piece), merges.append((piece[:cut], piece[cut:]))
        made = Tokenizer(models.BPE({each: at for at, each in enumerate(pieces)}, merges))
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        made.add_special_tokens(["<s>", *special])
        made.add_tokens(self.added)
        return TokenizersBackend(
            tokenizer_object=made, bos_token="<s>", eos_token=self.stops[0], chat_template=self.template
        )


TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FAMILIES = {
    # As with Hermes itself, only a second template knows tools.
    "hermes": Family(
        {"default": HERMES.replace("if tools", "if false") + "\n", "tool_use": "\n" + HERMES},
        ["<|im_end|>"],
        "<|im_start|>",
        TAGS,
    ),
    "qwen-xml": Family(QWEN_XML, ["<|im_end|>"], "<|im_start|>", TAGS),
    "llama": Family(LLAMA, ["<|eot_id|>"], "<|start_header_id|> <|end_header_id|> <|python_tag|>"),
    "mistral": Family(
        MISTRAL,
        ["</s>"],
        "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
        is_sentencepiece=True,
    ),
    "gemma": Family(GEMMA, ["<turn|>"], '<|turn> <|tool> <tool|> <|tool_call> <tool_call|> <|"|>', [], True),
    "gpt-oss": Family(HARMONY, ["<|return|>", "<|call|>"], "<|start|> <|end|> <|channel|> <|message|> <|constrain|>"),
}

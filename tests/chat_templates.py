"""Chat templates that write tool calls in the ways of several families, and a tokenizer of bytes to go with them."""

import json
import re
from dataclasses import dataclass

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

_CHAT = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}CALLS"
    "{% else %}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_EACH = "{%% for c in calls %%}%s{%% endfor %%}"
_PAIRS = "{%% for key, value in c.arguments.items() %%}%s{%% endfor %%}"
_BARE = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_ONE_ONLY = "{% if calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
_PARAMETERS = '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
_XML_PAIRS = _PAIRS % ("<parameter={{ key }}>\n" + _BARE + "\n</parameter>\n")
_TYPED_PAIRS = _PAIRS % ('<arg name="{{ key }}" string="{{ (value is string) | tojson }}">' + _BARE + "</arg>\n")
_CALLS = {
    "hermes": _EACH % "<tool_call>\n{{ c | tojson }}\n</tool_call>",
    "xml": _EACH % ("<tool_call>\n<function={{ c.name }}>\n" + _XML_PAIRS + "</function>\n</tool_call>"),
    "key-value": _EACH
    % ("<tool_call>{{ c.name }}" + _PAIRS % ("<key>{{ key }}</key><value>" + _BARE + "</value>") + "</tool_call>"),
    "invoke": "<calls>"
    + _EACH % ('<invoke name="{{ c.name }}">' + _PAIRS % ('<arg name="{{ key }}">' + _BARE + "</arg>") + "</invoke>")
    + "</calls>",
    "typed": "<calls>\n" + _EACH % ('<invoke name="{{ c.name }}">\n' + _TYPED_PAIRS + "</invoke>\n") + "</calls>",
    "bare": _ONE_ONLY + _EACH % _PARAMETERS,
    "python-tag": _ONE_ONLY + "<|python_tag|>" + _EACH % _PARAMETERS + "<|eom|>",
    "array": "[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}' + _COMMA + "{% endfor %}]",
    "named": _EACH % "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
    "named-with-id": "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    "fenced": "<|calls|>" + _EACH % "<|call|>{{ c.name }}\n```json\n{{ c.arguments + '\\n' }}```<|done|>" + "<|all|>",
    "python": "["
    + _EACH % ("{{ c.name }}(" + _PAIRS % ("{{ key }}={{ value | tojson }}" + _COMMA) + ")" + _COMMA)
    + "]",
    "python-lines": "<calls>"
    + _EACH % ("{{ c.name }}(" + _PAIRS % ("{{ key }}={{ ([value] | string)[1:-1] }}" + _COMMA) + ")\n")
    + "</calls>",
}


def template_with(calls):
    return _CHAT.replace("CALLS", calls if calls.endswith("<|eom|>") else calls + "<|im_end|>")


TEMPLATES = {name: template_with(calls) for name, calls in _CALLS.items()}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_files(template, special=(), plain=()):
    """A token for each byte, and a special one for each <|tag|> or [TAG] of the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", *re.findall(r"<\|\w+\|>|\[[A-Z_]+\]", template), *special])
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
    config = {"eos_token": "<|endoftext|>", "chat_template": template}
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


# Inkling's turns: typed messages, an effort before the first question, and no opening of the answer.
TYPED_MESSAGES = (
    "{% if tools %}<|message_system|>tool_declare<|content_xml|>{{ tools | tojson }}<|end_message|>{% endif %}"
    "<|message_system|><|content_text|>Effort: {{ reasoning_effort or 'high' }}<|end_message|>"
    "{% set roles = {'user': '<|message_user|>', 'assistant': '<|message_model|>', 'tool': '<|message_tool|>'} %}"
    "{% for m in messages %}{% set role = roles.get(m.role, '<|message_system|>') %}"
    "{% if m.reasoning_content %}{{ role }}<|content_thinking|>{{ m.reasoning_content }}<|end_message|>{% endif %}"
    "{% if m.content %}{{ role }}<|content_text|>{{ m.content }}<|end_message|>{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ role }}{{ c.function.name }}<|content_invoke_tool_json|>"
    "{{ {'name': c.function.name, 'args': c.function.arguments} | tojson(separators=(',', ':')) }}<|end_message|>"
    "{% endfor %}{% if m.role == 'assistant' %}<|content_model_end_sampling|>{% endif %}{% endfor %}"
)


@dataclass(frozen=True)
class Script:
    ids: tuple[int, ...]

    def allowed(self):
        return np.arange(4096) == self.ids[0] if self.ids else None

    def after(self, token):
        return Script(self.ids[1:])


def says(llm, text):
    ids = llm.tokenizer.encode(text)
    return {"constraint": Script(tuple(ids)), "max_tokens": len(ids)}

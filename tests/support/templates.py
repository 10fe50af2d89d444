"""Small chat templates that write reasoning and tool calls as each family's own template does, with their tokens."""

from tokenizers import AddedToken

from support.checkpoints import byte_tokenizer, write_tokenizer

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
_ALTERNATE = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}"
)


def _turns(body, opening="<|start|>assistant\n"):
    head = "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    return f"{_TOOLS}{head}{body}<|end|>{{% endfor %}}{{% if add_generation_prompt %}}{opening}{{% endif %}}"


# For each family: its template, its special tokens, and its other added tokens.
FAMILIES = {
    "qwen": (
        _turns(
            f'{_CALLS}<tool_call>\n{{"name": "{{{{ c.function.name }}}}", "arguments": {_ARGUMENTS}}}\n</tool_call>'
            "{% endfor %}",
            "<|start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        ),
        [],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "llama3": (
        _turns(
            "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
            f'{_CALLS}{{"name": "{{{{ c.function.name }}}}", "parameters": {_ARGUMENTS}}}{{% endfor %}}'
        ),
        ["<|python_tag|>", "<|eom_id|>"],
        [],
    ),
    "mistral": (
        _ALTERNATE
        + _turns(
            f"{{{{ '[TOOL_CALLS][' if m.tool_calls }}}}{_CALLS}{_SHORT_ID}{{{{ c.function | tojson }}}}"
            "{{ ']' if loop.last else ', ' }}{% endfor %}"
        ),
        ["[TOOL_CALLS]"],
        [],
    ),
    "magistral": (
        _turns(
            "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
            f"{_CALLS}{_SHORT_ID}[TOOL_CALLS]{{{{ c.function.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}"
            "{% endfor %}"
        ),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "gpt-oss": (
        "Effort: {{ reasoning_effort or 'medium' }}"
        "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}"
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}<|start|>assistant to=functions.{{ c.function.name }}"
        f"<|channel|>commentary json<|message|>{_ARGUMENTS}<|call|>"
        "{% else %}<|start|>{{ m.role }}{{ ' to=assistant' if m.role == 'tool' }}<|message|>{{ m.content }}<|end|>"
        "{% endif %}{% endfor %}<|start|>assistant",
        ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"],
        [],
    ),
    # Its markers are plain text, and its template knows nothing of tools.
    "smollm2": (
        "{% if messages[0].role != 'system' %}<|start|>system\nI am named SmolLM, trained by Hugging Face<|end|>"
        "{% endif %}{% for m in messages %}<|start|>{{ m.role + '\n' + m.content }}<|end|>{% endfor %}"
        "<|start|>assistant\n",
        [],
        [],
    ),
    # The template opens the reasoning itself, with a marker that is plain text.
    "r1": (_turns("", "<|start|>assistant\n<think>\n"), [], []),
}


def write_family(folder, name):
    template, special, added = FAMILIES[name]
    tokenizer = byte_tokenizer(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return write_tokenizer(folder, tokenizer, template)

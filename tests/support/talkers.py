"""A tiny Llama that says scripts: its next token is a table lookup on the last one."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken

from support.checkpoints import byte_tokenizer, write_tokenizer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# It is shaped like Qwen's. A prompt ends with a cue, which chooses the script: `cue` if that variable is set, and
# otherwise <|call|> while there are tools and no result yet, or else <|plain|>.
CUES = ["<|plain|>", "<|call|>"]
TEMPLATE = """\
{% if tools %}<|start|>system
Functions: {{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% endif %}
{% for c in m.tool_calls or [] %}
<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% if cue is defined %}<|{{ cue }}|>{% elif
    tools and messages[-1].role != 'tool' %}<|call|>{% else %}<|plain|>{% endif %}
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# Off its scripts, as where a grammar forces other tokens, it prefers these in this order, and so ends any JSON soon.
CLOSERS = ["<|end|>", '"', "}", "]", ",", "7"]
_WIDTH = 128


def write_talker(folder, scripts, *, template=TEMPLATE, tokenizer=None, lead=30.0, **config):
    """Each script is a list of token texts, of which the first is its cue. A text that is no token yet becomes one.

    A token has one successor, so scripts that share a token go on alike from there. Make a cue of your own a control
    token, such as "<|mine|>", and choose it with chat_template_kwargs={"cue": "mine"}.
    """
    texts = list(dict.fromkeys(text for script in scripts for text in script))
    if tokenizer is None:
        tokenizer = byte_tokenizer(dict.fromkeys([*CUES, *(text for text in texts if text.startswith("<|"))]))
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])

    def token(text):
        if len(ids := tokenizer.encode(text, add_special_tokens=False).ids) == 1:
            return ids[0]
        tokenizer.add_tokens([AddedToken(text, normalized=False)] * (tokenizer.token_to_id(text) is None))
        return tokenizer.token_to_id(text)

    ids = {text: token(text) for text in texts}
    following = {ids[a]: ids[b] for script in scripts for a, b in zip(script, script[1:], strict=False)}  # noqa: RUF007
    size, scale = tokenizer.get_vocab_size() + 5, _WIDTH**-0.5  # The last norm makes a state's one entry 1 / scale.
    table, head = np.zeros((2, size, _WIDTH), np.float32)
    table[:, 0] = 1
    for rank, closer in enumerate(map(tokenizer.token_to_id, CLOSERS)):
        if closer is not None:
            head[closer] = lead * (0.6 - 0.03 * rank) * scale
    for state, (before, after) in enumerate(following.items(), 1):
        table[before], head[after, state] = np.eye(_WIDTH)[state], lead * scale
    layer = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    layer += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    weights = {"model.embed_tokens": table.copy(), "lm_head": head.copy()}
    weights |= {f"model.layers.0.{name}": np.zeros((_WIDTH, _WIDTH), np.float32) for name in layer}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = np.ones(_WIDTH, np.float32)
    write_tokenizer(folder, tokenizer, template)
    save_file({f"{name}.weight": tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    shape = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
    kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps({**kind, **shape, "vocab_size": size, **config}))
    return folder

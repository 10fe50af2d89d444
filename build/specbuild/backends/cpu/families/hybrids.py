"""The families that mix attention with recurrent layers."""

import math
from dataclasses import replace

from specserve.runtime.backends.cpu.shape import LayerShape

from ....models.architecture import text_rope
from ....models.config import QWEN3_5_DEFAULTS, Config
from ..layout import HEAD_NORMS, LLAMA_NAMES, Style
from .llama import Llama


class Qwen35(Llama):
    defaults = QWEN3_5_DEFAULTS
    reads = ("partial_rotary_factor", "mlp_only_layers", "linear_attention")
    spare = r"^mtp\."

    def filled_in(self) -> Config:
        period = self.settings.number("full_attention_interval", 4)
        usual = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(self.count)]
        return {"layer_types": self.config.get("layer_types") or usual, "sliding_window": None}

    def layer(self, index: int) -> LayerShape:
        if self.kinds[index] != "linear_attention":
            return replace(super().layer(index), is_gated=True)
        number = self.settings.number
        return LayerShape(
            self.sizes.intermediate_size,
            *(
                number("linear_num_value_heads", 32),
                number("linear_num_key_heads", 16),
                number("linear_key_head_dim", 128),
            ),
            rope=None,
            mixer="delta_rule",
            value_size=number("linear_value_head_dim", 128),
            conv_width=number("linear_conv_kernel_dim", 4),
        )

    def ropes(self) -> list[tuple[Config, int]]:
        return [(text_rope(parameters), channels) for parameters, channels in super().ropes()]

    def style(self) -> Style:
        return Style(LLAMA_NAMES | HEAD_NORMS, self.attention_biases(), norm_offset=1)


class Lfm2(Llama):
    defaults = {"num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True}  # noqa: RUF012
    reads = ("conv",)

    def filled_in(self) -> Config:
        settings = self.settings
        inner = settings.number(settings.first_of("block_ff_dim", "intermediate_size"), 12288)
        if settings.flag("block_auto_adjust_ff_dim", True):
            inner = int(2 * inner / 3)
            if self.config.get("block_ffn_dim_multiplier", 1) is not None:
                multiple = settings.number("block_multiple_of", 256)
                inner = -(-int(settings.real("block_ffn_dim_multiplier", 1) * inner) // multiple) * multiple
        attending = settings.layer_ids("full_attn_idxs") if "full_attn_idxs" in settings.values else range(self.count)
        usual = ["full_attention" if index in attending else "conv" for index in range(self.count)]
        return {
            "intermediate_size": inner,
            "sliding_window": None,
            "layer_types": self.config.get("layer_types") or usual,
            "rms_norm_eps": settings.real("norm_eps", 1e-5),
            "tie_word_embeddings": settings.flag(settings.first_of("tie_embedding", "tie_word_embeddings")),
        }

    def layer(self, index: int) -> LayerShape:
        if self.kinds[index] != "conv":
            return super().layer(index)
        # Its channels are independent, so a head is only a thread's share of them.
        size, width = math.gcd(self.sizes.hidden_size, 256), self.settings.number("conv_L_cache", 3)
        heads = self.sizes.hidden_size // size
        return LayerShape(self.sizes.intermediate_size, heads, heads, size, None, None, "convolution", conv_width=width)

    def style(self) -> Style:
        names = {
            "attention_norm": "operator_norm",
            "mlp_norm": "ffn_norm",
            "norm": "embedding_norm",
            "query_norm": "self_attn.q_layernorm",
            "key_norm": "self_attn.k_layernorm",
            "output": "self_attn.out_proj",
            "gate": "feed_forward.w1",
            "up": "feed_forward.w3",
            "down": "feed_forward.w2",
        }
        return Style(names, ("conv",) * self.settings.flag("conv_bias"))

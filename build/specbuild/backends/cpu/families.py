"""The families that the cpu engine runs. Each says how its config describes layers, where that is not as in a Llama."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from specserve.runtime.backends.cpu.shape import LayerShape, Rope, Shape

from ...models.architecture import inverse_frequencies, read_architecture, rotary_scale, text_rope, unsupported_rope
from ...models.config import QWEN3_5_DEFAULTS, Config, check_types, normalize_config, with_defaults
from ...models.features import unusual_keys
from ...models.settings import Settings, without_nulls
from .layout import HEAD_NORMS, LLAMA_NAMES, Layout, Style, decoder_layout

_MOST_LAYERS, _LARGEST_HEAD, _WIDEST_CONVOLUTION = 4096, 1024, 8


class Llama:
    """Also Mistral, Qwen2 and Qwen3, whose differences `read_architecture` knows."""

    defaults: Config = {}  # noqa: RUF012  What transformers assumes for a key that is left out, beyond `FAMILIES`.
    reads: tuple[str, ...] = ()  # the keys that it implements, among those that a Llama leaves alone
    layer_kinds: tuple[str, ...] = ("full_attention", "sliding_attention")
    spare: str = "$^"  # matches the tensors that a checkpoint may hold and its decoder does not use

    def __init__(self, config: Config, name: str) -> None:
        """`config` is the decoder's own."""
        check_types(config, name, in_full=True)
        self.config = with_defaults(self.defaults | config)
        self.settings = Settings(without_nulls(self.config), name)
        self.count = self.settings.number("num_hidden_layers")
        if self.count > _MOST_LAYERS:
            raise self.settings.bad_value("num_hidden_layers", self.count, f"at most {_MOST_LAYERS}")
        self.config |= self.filled_in()
        self.sizes = read_architecture(self.config, name)

    def filled_in(self) -> Config:
        """The keys that transformers derives from others."""
        return {}

    @cached_property
    def kinds(self) -> list[str]:
        """A list of the wrong length is reported with the tensors."""
        return [*(self.config.get("layer_types") or ()), *["full_attention"] * self.count][: self.count]

    def layer(self, index: int) -> LayerShape:
        sizes = self.sizes
        window = sizes.windows[index] if index < len(sizes.windows) else None
        return LayerShape(sizes.intermediate_size, sizes.heads, sizes.kv_heads, sizes.head_size, window)

    def ropes(self) -> list[tuple[Config, int]]:
        """The parameters of each, and the channels that it turns."""
        share = self.settings.real("partial_rotary_factor", 1)
        return [(self.sizes.rope, int(self.sizes.head_size * min(share, 1)))]

    def rope(self, parameters: Config, channels: int) -> Rope:
        return Rope(tuple(inverse_frequencies(parameters, channels)), rotary_scale(parameters))

    def style(self) -> Style:
        sizes = self.sizes
        biases = ("qkv",) * sizes.qkv_bias + ("output",) * sizes.output_bias + ("gate_up", "down") * sizes.mlp_bias
        return Style(LLAMA_NAMES | (HEAD_NORMS if sizes.qk_norm else {}), biases)

    def extras(self) -> Config:
        """The fields of its `Shape` that are not the defaults."""
        return {}

    def attention_biases(self) -> tuple[str, ...]:
        return ("qkv", "output") * self.settings.flag("attention_bias")

    def unimplemented(self) -> Iterator[str]:
        """Each feature of the config that the engine would get wrong."""
        config = self.config
        yield from unusual_keys({key: value for key, value in config.items() if key not in self.reads})
        if "auto_map" not in self.reads and "AutoModelForCausalLM" in (config.get("auto_map") or {}):
            yield "model code of its own (auto_map)"
        for kind in sorted(set(self.kinds)):
            if kind not in self.layer_kinds or (kind == "sliding_attention" and not any(self.sizes.windows)):
                yield f"layer_types = {kind}"
        if config["model_type"] == "llama" and config.get("sliding_window"):
            yield f"sliding_window = {config['sliding_window']} on a Llama"
        yield from unfit_layers(map(self.layer, range(self.count)))
        yield from self.unimplemented_ropes()

    def unimplemented_ropes(self) -> Iterator[str]:
        for parameters, _ in self.ropes():
            yield from unsupported_rope(parameters)

    @cached_property
    def layout(self) -> Layout:
        sizes, layers = self.sizes, tuple(map(self.layer, range(self.count)))
        ropes = tuple(rounded(self.rope(*each)) for each in self.ropes())
        shape = Shape(sizes.vocab_size, sizes.hidden_size, sizes.norm_epsilon, layers, ropes, **self.extras())
        return decoder_layout(shape, self.style(), sizes.tied_embeddings)

    @property
    def identity(self) -> Config:
        """With the weights, it fixes the engine. For a plain Llama it is what cached engines have always had."""
        if type(self) is Llama:
            return asdict(self.sizes)
        return {
            "shape": self.layout.shape.spec("none"),
            "style": asdict(self.style()),
            "tied": self.sizes.tied_embeddings,
        }

    def is_spare(self, name: str) -> bool:
        return bool(re.search(self.spare, name))


def unfit_layers(layers: Iterable[LayerShape]) -> Iterator[str]:
    """The sizes that the kernels cannot take."""
    for layer in dict.fromkeys(layers):
        for size in {layer.head_size, layer.value_size or layer.head_size}:
            if size % 16 or size > _LARGEST_HEAD:
                yield f"head_dim = {size} ({'not a multiple of 16' if size % 16 else f'over {_LARGEST_HEAD}'})"
        if layer.heads % layer.kv_heads:
            yield f"num_key_value_heads = {layer.kv_heads} (not a divisor of its {layer.heads} heads)"
        if layer.conv_width > _WIDEST_CONVOLUTION:
            yield f"a convolution of {layer.conv_width} tokens (over {_WIDEST_CONVOLUTION})"


def rounded(rope: Rope) -> Rope:
    """So that machines whose powers differ in the last bit write the same engine."""
    return Rope(tuple(float(f"{each:.12g}") for each in rope.inv_freq), float(f"{rope.scale:.12g}"))


class SmolLM3(Llama):
    defaults = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}  # noqa: RUF012
    reads = ("no_rope_layers",)

    def filled_in(self) -> Config:
        period = self.settings.number("no_rope_layer_interval", 4)
        turns = self.config.get("no_rope_layers") or [(index + 1) % period for index in range(self.count)]
        if not isinstance(turns, list) or len(turns) < self.count:
            raise self.settings.bad_value("no_rope_layers", turns, "a list with a number for each layer")
        window = self.settings.flag("use_sliding_window") and self.config.get("sliding_window")
        kinds = ["sliding_attention" if window and not each else "full_attention" for each in turns[: self.count]]
        kinds = self.config.get("layer_types") or kinds
        return {"no_rope_layers": turns, "layer_types": kinds, "sliding_window": window or None}

    def layer(self, index: int) -> LayerShape:
        """Despite the key's name, 1 marks a layer with RoPE."""
        return replace(super().layer(index), rope=0 if self.config["no_rope_layers"][index] else None)

    def style(self) -> Style:
        return Style(biases=self.attention_biases() + ("gate_up", "down") * self.settings.flag("mlp_bias"))


class Phi3(Llama):
    """Also Phi-4-mini. The code that these are published with is the same model as transformers' own."""

    reads = ("partial_rotary_factor", "auto_map")

    def rope(self, parameters: Config, channels: int) -> Rope:
        """LongRoPE has other frequencies past the original context, so `check` ends the context there."""
        if parameters["rope_type"] != "longrope":
            return super().rope(parameters, channels)
        factors, original = parameters["short_factor"], self.settings.number("original_max_position_embeddings")
        if not (
            isinstance(factors, list)
            and len(factors) == channels // 2
            and all(type(each) in (int, float) and each > 0 for each in factors)
        ):
            raise self.settings.bad_value("short_factor", factors, f"a list of {channels // 2} positive numbers")
        growth = max(self.settings.number("max_position_embeddings") / original, 1)
        plain = inverse_frequencies(parameters, channels)
        scale = math.sqrt(1 + math.log(growth) / math.log(max(original, 2)))
        return Rope(tuple(each / factor for each, factor in zip(plain, factors, strict=True)), scale)

    def unimplemented_ropes(self) -> Iterator[str]:
        return unsupported_rope(self.sizes.rope, ("default", "longrope"))

    def style(self) -> Style:
        return Style(is_fused=True)


class Gemma3(Llama):
    reads: tuple[str, ...] = ("final_logit_softcapping",)

    def layer(self, index: int) -> LayerShape:
        layer = super().layer(index)
        return replace(layer, rope=int(bool(layer.window)), query_scale=self.query_scale())

    def query_scale(self) -> float:
        return float(self.settings.real("query_pre_attn_scalar", 256) ** -0.5)

    def ropes(self) -> list[tuple[Config, int]]:
        """That of the full layers, and that of the sliding ones."""
        local = {"rope_type": "default", "rope_theta": self.config["rope_local_base_freq"]}
        local |= self.settings.section("rope_parameters").section("sliding_attention").values
        return [*super().ropes(), (local, self.sizes.head_size)]

    def style(self) -> Style:
        around = {
            "attention_post_norm": "post_attention",
            "mlp_norm": "pre_feedforward",
            "mlp_post_norm": "post_feedforward",
        }
        names = LLAMA_NAMES | HEAD_NORMS | {name: f"{module}_layernorm" for name, module in around.items()}
        return Style(names, self.attention_biases(), norm_offset=1)

    def extras(self) -> Config:
        cap = self.settings.real("final_logit_softcapping", 0) or None
        return {"activation": "gelu_pytorch_tanh", "embedding_scale": self.sizes.hidden_size**0.5, "logit_cap": cap}


class Gemma4(Gemma3):
    defaults: Config = {  # noqa: RUF012
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "hidden_size_per_layer_input": 256,
    }
    reads = (*Gemma3.reads, "per_layer_config", "use_bidirectional_attention", "num_experts")
    spare = r"\.self_attn\.[kv]_(proj|norm)\."  # Layers that borrow their keys and values may still hold these.

    def filled_in(self) -> Config:
        usual = ["sliding_attention" if (index + 1) % 6 else "full_attention" for index in range(self.count)]
        return {"layer_types": [*(self.config.get("layer_types") or usual)[:-1], "full_attention"]}

    def layer(self, index: int) -> LayerShape:
        layer, own, kind = super().layer(index), self._overrides(index), self.kinds[index]
        layer = replace(
            layer,
            head_size=own.number("head_dim", layer.head_size),
            kv_heads=own.number("num_key_value_heads", layer.kv_heads),
        )
        if index < (owners := self.count - self.settings.count("num_kv_shared_layers")):
            return layer
        if not (sources := [each for each in range(owners) if self.kinds[each] == kind]):
            raise self.settings.bad_value(
                "num_kv_shared_layers", self.count - owners, "fewer, so that each kind of layer has keys to read"
            )
        widening = 1 + self.settings.flag("use_double_wide_mlp")
        return replace(layer, kv_from=sources[-1], intermediate_size=widening * layer.intermediate_size)

    def query_scale(self) -> float:
        return 1.0

    def ropes(self) -> list[tuple[Config, int]]:
        usual = {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
        stated = Settings({"rope_parameters": usual} | self.settings.values, self.settings.name).section(
            "rope_parameters"
        )
        sizes = {kind: self.layer(self.kinds.index(kind)).head_size for kind in set(self.kinds)}
        return [
            ({"rope_type": "default", "rope_theta": 1e4} | stated.section(kind).values, sizes.get(kind, 0))
            for kind in usual
        ]

    def rope(self, parameters: Config, channels: int) -> Rope:
        """A proportional rope pairs all the channels as usual, and leaves the slowest pairs still."""
        own = Settings(parameters, self.settings.name)
        own.real("rope_theta", 1)
        if parameters["rope_type"] != "proportional":
            return super().rope(parameters, channels)
        turning, factor = int(own.real("partial_rotary_factor", 1) * channels // 2), own.real("factor", 1)
        frequencies = enumerate(inverse_frequencies(parameters, channels))
        return Rope(tuple(each / factor if index < turning else 0.0 for index, each in frequencies))

    def unimplemented_ropes(self) -> Iterator[str]:
        for parameters, _ in self.ropes():
            yield from unsupported_rope(parameters) if parameters["rope_type"] != "proportional" else ()

    def unimplemented(self) -> Iterator[str]:
        config, vocab_size = self.config, self.sizes.vocab_size
        if self.settings.flag("enable_moe_block"):
            yield "experts (enable_moe_block)"
        if config.get("use_bidirectional_attention") == "all":
            yield "use_bidirectional_attention = all"
        if self._side_size and (rows := config.get("vocab_size_per_layer_input", 262144)) != vocab_size:
            yield f"vocab_size_per_layer_input = {rows} (not its vocab_size)"
        if self._side_size % 16 or self._side_size > _LARGEST_HEAD:
            yield f"hidden_size_per_layer_input = {self._side_size} (not a multiple of 16, up to {_LARGEST_HEAD})"
        keys = {key for index in range(self.count) for key in self._overrides(index).values}
        yield from (f"{key} in per_layer_config" for key in sorted(keys - {"head_dim", "num_key_value_heads"}))
        yield from super().unimplemented()

    def style(self) -> Style:
        style = super().style()
        return replace(
            style,
            names={**style.names, **({"side_post_norm": "post_per_layer_input_norm"} if self._side_size else {})},
            norm_offset=0,
            norms_values=True,
            keys_are_values=self.settings.flag("attention_k_eq_v"),
            scales_residual=True,
        )

    def extras(self) -> Config:
        return super().extras() | {"side_size": self._side_size or None}

    @property
    def _side_size(self) -> int:
        return self.settings.count("hidden_size_per_layer_input")

    def _overrides(self, index: int) -> Settings:
        """The sizes in which a layer differs. transformers saves them by layer, and published configs by kind."""
        settings = self.settings
        if "per_layer_config" in self.config:
            by_layer = settings.section("per_layer_config")
            return by_layer.section(next((key for key in by_layer.values if key.lstrip("0") == str(index or "")), ""))
        own = {"head_dim": settings.number("global_head_dim", 512)}
        if settings.flag("attention_k_eq_v") and "num_global_key_value_heads" in settings.values:
            own["num_key_value_heads"] = settings.number("num_global_key_value_heads")
        return Settings(own if self.kinds[index] == "full_attention" else {}, settings.name)


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}


class Qwen35(Llama):
    defaults = QWEN3_5_DEFAULTS
    reads = ("partial_rotary_factor", "mlp_only_layers")
    layer_kinds = ("full_attention", "linear_attention")
    spare = r"^mtp\."

    def filled_in(self) -> Config:
        period = self.settings.number("full_attention_interval", 4)
        usual = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(self.count)]
        return {"layer_types": self.config.get("layer_types") or usual}

    def layer(self, index: int) -> LayerShape:
        if self.kinds[index] != "linear_attention":
            return replace(super().layer(index), window=None, is_gated=True)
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
    layer_kinds = ("full_attention", "conv")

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


# By model_type, with the name of its class without "ForCausalLM". A type that ends in `_text` may be nested in a config
# of the type without that, beside towers for images and sound.
KINDS: dict[str, tuple[str, type[Llama]]] = {
    "llama": ("Llama", Llama),
    "mistral": ("Mistral", Llama),
    "qwen2": ("Qwen2", Llama),
    "qwen3": ("Qwen3", Llama),
    "qwen3_5_text": ("Qwen3_5", Qwen35),
    "smollm3": ("SmolLM3", SmolLM3),
    "phi3": ("Phi3", Phi3),
    "gemma3_text": ("Gemma3", Gemma3),
    "gemma4_text": ("Gemma4", Gemma4),
    "gemma4_unified_text": ("Gemma4Unified", Gemma4Unified),
    "lfm2": ("Lfm2", Lfm2),
}


def read_family(config: dict[str, Any], name: str) -> Llama | None:
    """None if the engine has no such model. It raises a `RecipeError` for a config that cannot be read."""
    config = normalize_config(config, name)
    nested, classes = config.get("text_config"), set(config.get("architectures") or ())
    if (kind := f"{config.get('model_type')}{'_text' * bool(nested)}") not in KINDS:
        return None
    stem, family = KINDS[kind]
    if not classes <= {f"{stem}ForCausalLM", *[f"{stem}ForConditionalGeneration"] * bool(nested)}:
        return None
    outer = {key: config[key] for key in ("tie_word_embeddings", "auto_map") if key in config}
    return family((nested or config) | outer | {"model_type": kind, "architectures": []}, name)

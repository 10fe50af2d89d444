"""Llama, which every family starts from, and those that differ from it by little."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property

from specserve.runtime.backends.cpu.shape import LayerShape, Rope, Shape

from ....models.architecture import inverse_frequencies, read_architecture, rotary_scale, unsupported_rope
from ....models.config import Config, check_types, with_defaults
from ....models.features import unusual_heads, unusual_settings
from ....models.settings import Settings, without_nulls
from ..layout import HEAD_NORMS, LLAMA_NAMES, Layout, Style, decoder_layout

_MOST_LAYERS, LARGEST_HEAD, _WIDEST_CONVOLUTION = 4096, 1024, 8


class Llama:
    """Also Mistral, Qwen2 and Qwen3, whose differences `read_architecture` knows."""

    defaults: Config = {}  # noqa: RUF012  What transformers assumes for a key that is left out, beyond `FAMILIES`.
    reads: tuple[str, ...] = ()  # the keys and the kinds of layer that it implements, and a Llama does not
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
        yield from unusual_settings(self.config, self.sizes, self.reads)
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
            yield from unusual_heads(layer.heads, layer.kv_heads, size)
            if size > LARGEST_HEAD:
                yield f"head_dim = {size} (over {LARGEST_HEAD})"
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

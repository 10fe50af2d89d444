"""Gemma 3 and 4."""

from collections.abc import Iterator
from dataclasses import replace

from specserve.runtime.backends.cpu.shape import LayerShape, Rope

from ....models.architecture import inverse_frequencies, unsupported_rope
from ....models.config import Config
from ....models.settings import Settings
from ..layout import HEAD_NORMS, LLAMA_NAMES, Style
from .llama import LARGEST_HEAD, Llama


class Gemma3(Llama):
    reads: tuple[str, ...] = ("final_logit_softcapping", "hidden_act")  # Only hidden_activation counts.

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
        if self._side_size % 16 or self._side_size > LARGEST_HEAD:
            yield f"hidden_size_per_layer_input = {self._side_size} (not a multiple of 16, up to {LARGEST_HEAD})"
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

"""Works out, from names and shapes alone, what an adapter does to each tensor of its base."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD

from ...config import with_defaults
from .adapter import Adapter, Pair, TrainedTokens
from .names import StoredNames, plain_name

Shapes = Mapping[str, tuple[int, ...]]

# GPT-2 and its kin store these matrices as [inputs, outputs].
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc", "c_fc2")
# transformers stacks the experts' matrices, in this order. A checkpoint may hold each expert's parts instead.
_STACKS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
OTHER_BASE = "Check that this is the base that it was trained on."


@dataclass(frozen=True)
class Update:
    """Adds scale * B @ A to a matrix, or to each matrix of a stack of experts."""

    pair: Pair
    scale: float
    transposed: bool = False
    experts: int = 1
    # If the tensor is one part of one expert, this is the expert and the part's first row in that expert's matrix.
    expert: int = 0
    first_row: int = 0


@dataclass(frozen=True)
class Change:
    origin: str  # the base's tensor that gives the type, and the values unless `whole` does
    shape: tuple[int, ...]
    whole: str | None = None  # the adapter's tensor that takes its place
    update: Update | None = None
    added: tuple[str, float] | None = None  # the adapter's tensor that is added to a bias, and its scale
    tokens: TrainedTokens | None = None


def saved_vocab_size(adapter: Adapter) -> int | None:
    """The rows of the embeddings or the head, if the adapter holds a whole copy of either."""
    saved = (
        each[table] for table in (EMBEDDINGS, LM_HEAD) for each in (adapter.trained, adapter.frozen) if table in each
    )
    return next((adapter.shapes[key][0] for key in saved if adapter.shapes[key]), None)


def unties(adapter: Adapter) -> bool:
    """Whether the head differs from the embeddings under this adapter, even if the base ties them.

    The adapter is merged as it computed in training. A change to one of the two reaches the other only if PEFT tied
    the changes too, which it does for trained tokens and under ensure_weight_tying.
    """
    config = adapter.config
    pairs = {plain_name(f"{pair.module}.weight"): pair for pair in adapter.pairs}
    tokens, head_tokens = adapter.tokens.get(EMBEDDINGS), adapter.tokens.get(LM_HEAD)
    if head_tokens and not (tokens and head_tokens.ids == tokens.ids):
        return True
    if config.ensure_weight_tying and EMBEDDINGS in adapter.trained and LM_HEAD not in pairs:
        return False
    if config.ensure_weight_tying and {EMBEDDINGS, LM_HEAD} <= pairs.keys() and not config.use_dora:
        return config.scale_of(pairs[EMBEDDINGS].module) != config.scale_of(pairs[LM_HEAD].module)
    return not {EMBEDDINGS, LM_HEAD}.isdisjoint([*pairs, *adapter.trained])


def is_tied(config: Mapping[str, Any], names: StoredNames) -> bool:
    """Some checkpoints store a tied head too, and many configs leave the key out."""
    stated = with_defaults({**config, **(config.get("text_config") or {})}).get("tie_word_embeddings")
    return bool(stated) or not names.find(LM_HEAD)


def is_transposed(adapter: Adapter, pair: Pair, config: Mapping[str, Any]) -> bool:
    """PEFT goes by each module's class, and saves the fan_in_fan_out of whichever module it saw last."""
    has_conv1d = adapter.config.fan_in_fan_out or config.get("model_type") in ("gpt2", "openai-gpt")
    return pair.is_embedding or (has_conv1d and pair.module.rpartition(".")[2] in _CONV1D)


def pattern_name(adapter: Adapter, pair: Pair) -> str:
    """The name that PEFT matches the config's patterns against, for the pair of one matrix. Its rank is checked."""
    config, name = adapter.config, f"{pair.module}.weight"
    if not config.targets_parameter(name):
        name, is_tied_head = pair.module, config.ensure_weight_tying and plain_name(name) == LM_HEAD
        if not (is_tied_head or config.targets_module(name)):
            text = f"has matrices for {name}, which its config does not target, so PEFT would leave them out"
            raise adapter.fault(text, "Check that its adapter_config.json is its own.")
    adapter.check_rank(pair, name)
    return name


def plan_changes(adapter: Adapter, shapes: Shapes, config: Mapping[str, Any]) -> dict[str, Change]:
    """By the name of each tensor that changes or is new. `shapes` and `config` are the base's."""
    return _Planner(adapter, shapes, config).plan()


class _Planner:
    def __init__(self, adapter: Adapter, shapes: Shapes, config: Mapping[str, Any]) -> None:
        self._adapter, self._config, self._names = adapter, config, StoredNames(shapes)
        self._tensors = {name: Change(name, shape) for name, shape in shapes.items()}
        self._base = dict(self._tensors)
        self._embeddings, self._head = self._names.find(EMBEDDINGS), self._names.head

    def plan(self) -> dict[str, Change]:
        adapter, embeddings, head = self._adapter, self._embeddings, self._head
        frozen, tied = dict(adapter.frozen), embeddings and is_tied(self._config, self._names)
        if embeddings and tied:
            self._tensors.setdefault(head, self._tensors[embeddings])
            if shared := frozen.get(EMBEDDINGS) or frozen.get(LM_HEAD):
                frozen = dict.fromkeys((EMBEDDINGS, LM_HEAD), shared) | frozen
        for name, key in (frozen | adapter.trained).items():
            self._replace(name, key)
        self._add_pairs()
        for name, tokens in adapter.tokens.items():
            self._add_tokens(name, tokens)
        if embeddings and tied and not unties(adapter):
            self._keep_tied(self._tensors[embeddings])
        elif tied and EMBEDDINGS in adapter.tokens and LM_HEAD not in adapter.tokens:
            raise adapter.fault("trains tokens of tied embeddings, and changes those or the head in another way too")
        self._check_vocabulary()
        return {name: change for name, change in self._tensors.items() if change != self._base.get(name)}

    def _keep_tied(self, embeddings: Change) -> None:
        """A head that is stored all the same gets the embeddings' changes."""
        own = self._tensors.pop(self._head)
        if self._head in self._base:
            whole = embeddings.whole if EMBEDDINGS in self._adapter.trained else own.whole
            self._tensors[self._head] = replace(embeddings, origin=self._head, whole=whole)

    def _stored(self, name: str) -> str:
        found = self._head if plain_name(name) == LM_HEAD else self._names.find(name)
        if found is None or found not in self._tensors:
            raise self._adapter.fault(f"changes {name}, but its base has no such tensor", OTHER_BASE)
        return found

    def _set(self, name: str, **fields: Any) -> None:
        self._tensors[name] = replace(self._tensors[name], **fields)

    def _require(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if shape != expected:
            text = f"was trained for {name} of shape {list(shape)}, but its base's is {list(expected)}"
            raise self._adapter.fault(text, OTHER_BASE)

    def _replace(self, name: str, key: str) -> None:
        stored, shape = self._stored(name), self._adapter.shapes[key]
        expected = self._tensors[stored].shape
        may_be_resized = name in (EMBEDDINGS, LM_HEAD, "lm_head.bias")
        self._require(stored, shape, (*shape[:1], *expected[1:]) if may_be_resized and shape else expected)
        self._set(stored, whole=key, shape=shape)

    def _check_vocabulary(self) -> None:
        if not self._embeddings or not (rows := saved_vocab_size(self._adapter)):
            return
        before = self._base[self._embeddings].shape[0]
        for name, change in self._tensors.items():
            # An MTP head may have copies of the tables.
            is_table = name in (self._embeddings, self._head) or change.shape[:1] == (before,)
            if is_table and change.shape[0] != rows:
                text = f"changes the vocabulary from {before} to {rows} tokens, but holds no {name} of that size"
                raise self._adapter.fault(text)

    def _add_tokens(self, name: str, tokens: TrainedTokens) -> None:
        stored = self._stored(name)
        shape, ids = self._tensors[stored].shape, tokens.ids
        if max(ids, default=0) >= shape[0]:
            text = f"trains the token {max(ids)}, but {stored} has {shape[0]} rows"
            raise self._adapter.fault(text, "Save it again with save_embedding_layers=True.")
        self._require(f"trained rows of {stored}", self._adapter.shapes[tokens.tensor], (len(ids), *shape[1:]))
        self._set(stored, tokens=tokens)

    def _add_pairs(self) -> None:
        stacked: dict[str, list[Pair]] = {}
        # For each parameter that it targets, PEFT wraps the module once more, so the first has the longest name.
        for pair in sorted(self._adapter.pairs, key=lambda pair: -len(pair.module)):
            module = pair.module.replace(".base_layer", "")
            if self._targeted_stacks(module) and not self._names.find(f"{module}.weight"):
                stacked.setdefault(module, []).append(pair)
            else:
                self._add_matrix(pair)
        for module, pairs in stacked.items():
            self._add_experts(module, pairs)

    def _add_matrix(self, pair: Pair) -> None:
        adapter, stored = self._adapter, self._stored(f"{pair.module}.weight")
        scale = adapter.config.scale_of(pattern_name(adapter, pair))
        transposed, shape = is_transposed(adapter, pair, self._config), self._product_shape(pair)
        self._require(stored, shape[::-1] if transposed else shape, self._tensors[stored].shape)
        for vector in filter(None, (pair.magnitude, pair.bias)):
            self._require(f"the outputs of {stored}", adapter.shapes[vector], shape[:1])
        self._set(stored, update=Update(pair, scale, transposed))
        if pair.bias:
            if not (bias := self._names.find(f"{pair.module}.bias")):
                text = f"has lora_bias, but {pair.module} of its base has no bias to add that to"
                raise adapter.fault(text, "Train it without lora_bias.")
            self._set(bias, added=(pair.bias, scale))

    def _add_experts(self, module: str, pairs: list[Pair]) -> None:
        adapter, names = self._adapter, self._targeted_stacks(module)
        if len(names) != len(pairs):
            raise adapter.fault(f"has {len(pairs)} pairs of matrices for {module}, but targets {', '.join(names)}")
        stacks = [self._stack(module, name) for name in names]
        found, expected = [self._product_shape(pair) for pair in pairs], [shape[1:] for shape, _ in stacks]
        # Which way round a stack's pair is depends on the family and on the release of PEFT, so the shapes must tell.
        ways = [way for way in (False, True) if [shape[::-1] if way else shape for shape in found] == expected]
        if not ways:
            text = f"was trained for experts of shapes {found} in {module}, but its base's are {expected}"
            raise adapter.fault(text, OTHER_BASE)
        if ways[1:]:
            raise adapter.fault(f"changes only square matrices of {module}, and does not record which way round")
        for pair, name, (shape, parts) in zip(pairs, names, stacks, strict=True):
            adapter.check_rank(pair, name, experts=shape[0])
            for stored, expert, first_row in parts:
                scale = adapter.config.scale_of(name)
                self._set(stored, update=Update(pair, scale, ways[0], shape[0], expert, first_row))

    def _targeted_stacks(self, module: str) -> list[str]:
        return list(filter(self._adapter.config.targets_parameter, (f"{module}.{name}" for name in _STACKS)))

    def _stack(self, module: str, name: str) -> tuple[tuple[int, ...], list[tuple[str, int, int]]]:
        """The stack's shape, and each of its stored tensors with that tensor's expert and first row."""
        for parts in _STACKS[name.rpartition(".")[2]]:
            if pieces := list(self._expert_parts(module, parts)):
                last, expert, first_row = pieces[-1]
                rows, *columns = self._tensors[last].shape
                return (expert + 1, first_row + rows, *columns), pieces
        stored = self._stored(name)
        return self._tensors[stored].shape, [(stored, 0, 0)]

    def _expert_parts(self, module: str, parts: tuple[str, ...]) -> Iterator[tuple[str, int, int]]:
        expert = 0
        while self._names.find(f"{module}.{expert}.{parts[0]}.weight"):
            first_row = 0
            for part in parts:
                yield (stored := self._stored(f"{module}.{expert}.{part}.weight")), expert, first_row
                first_row += self._tensors[stored].shape[0]
            expert += 1

    def _product_shape(self, pair: Pair) -> tuple[int, ...]:
        return self._adapter.shapes[pair.b][0], self._adapter.shapes[pair.a][1]

"""What calls return, on the server and in the client alike."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]
DraftSource = Literal["model", "lookup", "grammar", "prediction"]


@dataclass(frozen=True)
class ModelInfo:
    """What a server serves. A field is None if its repository does not say."""

    name: str
    backend: str | None = None
    target: str | None = None
    chat: bool | None = None  # whether it has a chat template
    max_seq_len: int | None = None
    max_draft_tokens: int | None = None  # 0 if it never speculates
    max_batch_size: int | None = None
    # These follow from the backend.
    options: tuple[str, ...] | None = field(default=None, compare=False)  # the request options that it honours
    exact: bool | None = field(default=None, compare=False)  # whether rounding can never change a greedy answer
    plans_rounds: bool | None = field(default=None, compare=False)  # whether a request can set its own draft length
    # These follow from the checkpoint and the recipe.
    tool_format: str | None = field(default=None, compare=False)
    reasoning_format: str | None = field(default=None, compare=False)
    generation_defaults: dict[str, float] | None = field(default=None, compare=False)  # for the OpenAI routes
    adapters: tuple[str, ...] = field(default=(), compare=False)  # the values that the option `adapter` takes

    def full_name(self, adapter: str | None) -> str:
        """The model's name, or MODEL/ADAPTER, which tells two models' adapters apart on the OpenAI routes."""
        return f"{self.name}/{adapter}" if adapter else self.name

    def to_parameters(self) -> dict[str, str]:
        """The fields as parameters for a Triton model's configuration."""
        return {key: json.dumps(value) for key, value in asdict(self).items() if key != "name"}

    @classmethod
    def from_parameters(cls, name: str, parameters: Mapping[str, str]) -> "ModelInfo":
        values = {key.name: json.loads(parameters[key.name]) for key in fields(cls)[1:] if key.name in parameters}
        values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        return cls(name, **values)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    # How many of the prompt's tokens were in the KV cache already, or None if the backend does not say.
    cached_tokens: int | None = field(default=None, compare=False)
    reasoning_tokens: int = field(default=0, compare=False)  # These are among the completion's tokens.
    # Of the tokens that were proposed from the option `prediction`, how many the target kept and how many it did not.
    accepted_prediction_tokens: int = field(default=0, compare=False)
    rejected_prediction_tokens: int = field(default=0, compare=False)

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Speculation:
    """How many proposals the target checked, how many tokens they held, and how many it kept.

    Only one branch of a tree can be kept, so with trees `tokens_per_round` says more than `acceptance_rate`.
    """

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_round(self) -> float:
        """The mean number of tokens that a round added, including its bonus token."""
        return 1 + self.accepted / self.rounds if self.rounds else 1.0

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(self.rounds + other.rounds, self.drafted + other.drafted, self.accepted + other.accepted)


@dataclass(frozen=True)
class DraftNode:
    """One proposed token."""

    parent: int  # the index of the node before it, or -1 if it follows the text so far
    source: DraftSource
    accepted: bool
    text_end: int = 0  # where an accepted token ends in its chunk's text


@dataclass(frozen=True)
class Round:
    """One verified proposal. Its chunk has the `accepted` tokens, and then the bonus token.

    A tree may mix sources. Then `source` is that of the last accepted token, and `nodes` has each one's.
    """

    source: DraftSource
    drafted: int  # This counts the tokens of all branches.
    accepted: int
    accepted_characters: int = field(default=0, compare=False)  # how much of the chunk's text they make
    tree: tuple[DraftNode, ...] = field(default=(), compare=False, repr=False)  # empty for a chain from one source

    @property
    def nodes(self) -> tuple[DraftNode, ...]:
        """The proposal, with parents first. In a chain, all accepted tokens have the same `text_end`."""
        ends = [self.accepted_characters] * self.accepted + [0] * (self.drafted - self.accepted)
        return self.tree or tuple(DraftNode(i - 1, self.source, i < self.accepted, end) for i, end in enumerate(ends))

    @property
    def positions(self) -> list[int]:
        """Each node's position on its branch, from 1."""
        positions: list[int] = []
        for node in self.nodes:
            positions.append(1 if node.parent < 0 else positions[node.parent] + 1)
        return positions

    def with_text(self, ends: Sequence[int]) -> "Round":
        """Add where each accepted token ends in the chunk's text. `ends` lacks end tokens and those after a stop."""
        padded = [0, *ends, *[max(ends, default=0)] * self.accepted]
        if not self.tree:
            return _chain(self.source, self.drafted, self.accepted, padded[self.accepted])
        path = iter(padded[1:])
        tree = tuple(replace(node, text_end=next(path)) if node.accepted else node for node in self.tree)
        return Round(self.source, self.drafted, self.accepted, padded[self.accepted], tree)


_chain = lru_cache(4096)(Round)  # The same few come in every step, and a frozen dataclass is slow to make.


@dataclass(frozen=True)
class ToolCall:
    """A call of a function. In a chunk, `arguments` is only the next piece of the call that has this index."""

    id: str
    name: str
    arguments: str  # a JSON object, as text
    index: int = 0  # its position among the answer's calls

    def to_json(self) -> dict[str, Any]:
        """The call as an item of a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log probability under the model itself, before any sampling option or grammar."""

    token_id: int
    text: str  # with U+FFFD for a part of a character
    bytes: list[int]
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: "list[TokenLogprob]" = field(default_factory=list)  # the likeliest tokens at its place, from the best down


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed answer. Only the last has a finish reason, usage, speculation and seed."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    speculation: Speculation | None = None
    seed: int | None = None
    round: Round | None = None  # None where the target decoded alone
    prompt_tokens: int | None = None  # Only the first chunk and the last have this.
    reasoning: str = ""  # It comes before this chunk's text.
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)  # one for each of `token_ids`, if they were asked for
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # The first chunk has all of these.

    @classmethod
    def joined(cls, chunks: "Sequence[Chunk]") -> "Chunk":
        """Merge the chunks into one, which has no round."""
        pieces: dict[int, list[ToolCall]] = {}
        for call in (call for chunk in chunks for call in chunk.tool_calls):
            pieces.setdefault(call.index, []).append(call)
        return replace(
            chunks[-1],
            text="".join(chunk.text for chunk in chunks),
            token_ids=[token for chunk in chunks for token in chunk.token_ids],
            round=None,
            reasoning="".join(chunk.reasoning for chunk in chunks),
            tool_calls=[replace(each[0], arguments="".join(p.arguments for p in each)) for each in pieces.values()],
            logprobs=[each for chunk in chunks for each in chunk.logprobs],
            prompt_logprobs=[each for chunk in chunks for each in chunk.prompt_logprobs],
        )


@dataclass(frozen=True)
class Reply:
    """A whole answer. To repeat a sampled answer, send the same request with its `seed`.

    On the tensorrt backend, that works only if the first request had a seed or a draft length too, and on
    vllm only if it had a seed. The llmapi backend refuses a seed.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    speculation: Speculation
    seed: int
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of the conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": [call.to_json() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text, **{key: value for key, value in more.items() if value}}

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> "Reply":
        """Join all the chunks of a finished stream."""
        last = chunks[-1] if chunks else Chunk("")
        if not (last.finish_reason and last.usage and last.speculation) or last.seed is None:
            raise ValueError("The stream has not finished: its last chunk has no finish reason.")
        whole = Chunk.joined(chunks)
        return cls(**{each.name: getattr(whole, each.name) for each in fields(Reply)})

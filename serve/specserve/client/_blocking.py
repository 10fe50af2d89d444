"""The methods of every blocking client, whether its models are behind a server or in this process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..runtime.api.results import Chunk, ModelInfo, Reply
from ._many import in_threads
from ._protocol import GenerateOptions, Prompt

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class BlockingClient(ABC):
    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return a whole answer. A str is raw text; a list of messages goes through the chat template."""
        return Reply.from_chunks(list(self._start(prompt, options, stream=False)))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[Chunk, None, None]:
        """Yield the answer as it is made. Closing or dropping the iterator cancels it."""
        return self._start(prompt, options, stream=True)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        return_exceptions: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[Any]:
        """Return a Reply for each prompt, in order. With `return_exceptions`, a failed one's error takes its place."""
        return in_threads(lambda prompt: self.generate(prompt, **options), prompts, concurrency, return_exceptions)

    def tokenize(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[int]:
        """The tokens that the model would be given for this prompt and these options."""
        return self._run_task("tokenize", prompt, options).token_ids

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._run_task(
            "detokenize", "", {"input_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        ).text

    @abstractmethod
    def describe(self) -> ModelInfo:
        """The model's name, backend and limits."""

    @abstractmethod
    def wait_until_ready(self, timeout: float = 60.0) -> None:
        """Return once the model can serve, or raise DeadlineExceeded."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_task(self, task: str, prompt: Prompt, options: GenerateOptions) -> Chunk:
        raise NotImplementedError(f"{type(self).__name__} cannot {task}.")

    @abstractmethod
    def _start(self, prompt: Prompt, options: GenerateOptions, stream: bool) -> Generator[Chunk, None, None]:
        """Check the request at once, and make it when the first chunk is asked for."""

"""transformers and llama.cpp as contenders in a benchmark."""

import queue
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from specserve import SpecserveError
from specserve.bench.measure import Contender, OpenAIContender
from specserve.bench.prompts import Prompt
from specserve.launch.endpoints import Endpoints
from specserve.runtime.engine.resources import thread_count


class Transformers:
    """`generate` in float32, in this process."""

    def __init__(self, target: str, draft: str, max_tokens: int) -> None:
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model, self.draft = load(target, dtype=torch.float32), load(draft, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(target)
        self._max_tokens = max_tokens

    def prompt_ids(self, prompt: Prompt) -> Any:
        template = self.tokenizer.apply_chat_template
        return template(prompt.messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")

    def contender(self, assisted: bool) -> Contender:
        def answer(prompt: Prompt) -> Iterator[tuple[int, None]]:
            streamer = _Counts()
            options = {"max_new_tokens": self._max_tokens, "do_sample": False, "streamer": streamer}
            options |= {"assistant_model": self.draft if assisted else None, **self.prompt_ids(prompt)}
            threading.Thread(target=self.model.generate, kwargs=options).start()
            streamer.counts.get(timeout=600)  # the prompt
            while count := streamer.counts.get(timeout=600):
                yield count, None

        return answer


class _Counts:
    """A streamer that passes on only how many tokens each step made."""

    def __init__(self) -> None:
        self.counts: queue.Queue[int] = queue.Queue()

    def put(self, tokens: Any) -> None:
        self.counts.put(tokens.numel())

    def end(self) -> None:
        self.counts.put(0)


def llama_contender(url: str, max_tokens: int) -> Contender:
    return OpenAIContender(url, {"max_tokens": max_tokens, "temperature": 0, "cache_prompt": False})


@contextmanager
def llama_cpp(binary: str, model: str, flags: str, slots: int, max_tokens: int) -> Iterator[Contender]:
    port = Endpoints(grpc_port=0, http_port=0, metrics_port=0).claimed().http_port
    command = [binary, "-m", model, "--host", "127.0.0.1", "--port", str(port), "--offline", "--cache-ram", "0"]
    command += ["-t", str(thread_count()), "-np", str(slots), "-c", str(2048 * slots), *shlex.split(flags)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            contender = None
            while contender is None:
                if process.poll() is not None:
                    log.seek(0)
                    raise SpecserveError(f"{shlex.join(command)} failed:\n{log.read()[-2000:].decode()}")
                try:
                    contender = llama_contender(f"127.0.0.1:{port}", max_tokens)
                except SpecserveError:  # still loading
                    time.sleep(0.5)
            yield contender
        finally:
            process.terminate()

"""Any OpenAI-compatible server as a contender."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from ..runtime.api.errors import SpecserveError
from .prompts import Prompt


class OpenAIContender:
    def __init__(
        self, url: str, settings: Mapping[str, Any], key: str | None = None, raw: bool = False, timeout: float = 600
    ) -> None:
        """`settings` go into every request. If they name no model, the first that the server lists is used."""
        url = url if url.startswith(("http://", "https://")) else f"http://{url}"
        self._base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._raw, self._timeout = raw, timeout
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
        self._settings = {**settings, "stream": True, "stream_options": {"include_usage": True}}
        if not settings.get("model"):
            with self._call("models") as response:
                self._settings["model"] = json.load(response)["data"][0]["id"]

    def __call__(self, prompt: Prompt) -> Iterator[tuple[int, None]]:
        """The API does not say how many tokens an event holds. Each counts as one, and `usage` supplies the rest."""
        body = {"prompt": prompt.text} if self._raw else {"messages": prompt.messages}
        counted, total, finished = 0, 0, False
        with self._call("completions" if self._raw else "chat/completions", {**self._settings, **body}) as lines:
            for line in lines:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if event.get("error"):
                    raise ValueError(event["error"])
                total = (event.get("usage") or {}).get("completion_tokens", total)
                for choice in event.get("choices") or ():
                    finished = finished or bool(choice.get("finish_reason"))
                    delta = choice.get("delta") or choice
                    if any(delta.get(key) for key in ("content", "reasoning_content", "reasoning", "text")):
                        counted += 1
                        yield 1, None
            if not finished:
                raise ValueError("its stream ended without a finish reason")
        yield max(0, total - counted), None

    @contextmanager
    def _call(self, route: str, body: object = None) -> Iterator[Any]:
        url = f"{self._base}/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise SpecserveError(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from error
        except (OSError, HTTPException, ValueError, LookupError) as error:
            raise SpecserveError(f"Cannot use {url}: {error}. Check that it is an OpenAI-compatible API.") from error

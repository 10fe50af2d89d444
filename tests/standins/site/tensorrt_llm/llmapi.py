"""The LLM API, with the fields of the release that the machine has. It computes on the CPU."""

import asyncio
import json
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from . import guided, heads, zoo
from .contract import CONTRACT, fault, record
from .speculation import CLASSES, NEWER, RELEASE, settings

globals().update(CLASSES)
SamplingParams, GuidedDecodingParams = map(settings, ("SamplingParams", "GuidedDecodingParams"))
_FIELDS = {
    name: fields["both"].split() + fields.get("later" if NEWER else "1.2", "").split()
    for name, fields in CONTRACT["llm_arguments"].items()
    if name != "about"
}
KvCacheConfig, _Arguments = (settings(name, _FIELDS[name]) for name in ("kv_cache_config", "LLM"))
if NEWER:
    SamplingParams.logprobs_mode = "raw"
    SamplingParams.params_imply_greedy_decoding = staticmethod(lambda *, temperature, top_p, top_k, min_p=None: None)
else:
    SamplingParams.params_imply_greedy_decoding = staticmethod(lambda *, temperature, top_p, top_k: None)


class RequestError(RuntimeError):
    pass


def _plain(value):
    return sorted(value) if isinstance(value, set) else getattr(value, "given", value)


def _check_speculation(config, args):
    """Upstream takes all of these, and then does harm."""
    assert config.one_engine or args.disable_overlap_scheduler
    if config.kind == "NGram":
        assert config.max_matching_ngram_size, "the default of 0 never drafts"
        assert config.is_public_pool is False, "the default shares text between requests"
    for each in (config, config.given.get("sa_config")):
        assert not getattr(each, "enable_global_pool", None), "it shares text between requests"
    assert not config.given.get("use_relaxed_acceptance_for_thinking"), "it accepts tokens that the target would not"
    if config.kind == "DraftTarget" and not NEWER:
        backs_off = config.max_concurrency or config.draft_len_schedule
        assert not backs_off, "rejection sampling would check the padding of a draft that was cut"


class LLM:
    def __init__(self, **keywords):
        # The executor imports the OpenAI server's code, which needs openai 1.108.1.
        from openai.types.responses.response_content_part_added_event import PartReasoningText  # noqa: F401

        self.args = args = _Arguments(**keywords)
        for name, value in (keywords | args.kv_cache_config.given).items():
            if isinstance(value, dict):  # Pydantic makes a section's class from it.
                settings(name, _FIELDS[name])(**value)
        config = args.speculative_config
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        assert args.tensor_parallel_size <= len(visible.split(","))
        assert args.kv_cache_config.max_tokens >= args.max_seq_len
        assert args.kv_cache_config.dtype in ("auto", "fp8")
        self.kind, self.one_engine, self.running = config and config.kind, config and config.one_engine, set()
        if config:
            _check_speculation(config, args)
        self.target, self.tokenizer, self.stored = _Model(args.model), None, {}
        zoo.load(args.model, self.target.config, args)
        if args.guided_decoding_backend:
            assert args.guided_decoding_backend == "llguidance"
            assert not args.skip_tokenizer_init, "the worker needs the tokenizer"
            if "no-guide" in RELEASE:
                cause = ValueError("Guided decoding is not supported for speculative decoding mode: DRAFT_TARGET.")
                raise RuntimeError("Executor worker returned error") from cause
            self.tokenizer = guided.load_tokenizer(args.tokenizer or args.model, self.target.width)
        head = heads.load(config, self.target.config, args) if self.one_engine else None
        self.draft = _Model(config.path) if self.kind == "DraftTarget" else None
        assert not self.draft or self.draft.width == self.target.width
        given = config and {name: _plain(value) for name, value in config.given.items()}
        overlap = not args.disable_overlap_scheduler
        record(
            "llm",
            gpus=visible,
            kind=self.kind,
            speculation=given,
            head=head,
            kv=args.kv_cache_config.given,
            overlap=overlap,
            arguments={name: value for name, value in keywords.items() if not hasattr(value, "given")},
        )

    def generate_async(self, inputs, sampling_params=None, lora_request=None, *, streaming=False, cache_salt=None):
        params = sampling_params
        assert lora_request is None
        assert streaming
        assert type(inputs) is list
        assert {type(token) for token in inputs} == {int}
        assert len(inputs) <= min(self.args.max_num_tokens, self.args.max_seq_len - 1)
        if self.args.skip_tokenizer_init and (params.end_id is None or params.stop or params.detokenize is not False):
            raise ValueError("tokenizer is required")
        if not (params.top_p is None or 0 < params.top_p <= 1) or (params.top_k or 0) < 0:
            raise ValueError("bad sampling option")
        assert params.embedding_bias is None, "it fails a batch whose last request has none"
        assert params.prompt_logprobs is None, "the stand-in has none"
        assert NEWER or not (self.one_engine and params.logprobs), "1.2 asserts this in the executor's own loop"
        if self.one_engine and params.logprobs is not None:
            raise RequestError("The following output options are not supported with speculative decoding: logprobs.")
        if NEWER and self.one_engine and params.min_p and not RELEASE.startswith("2."):
            raise RequestError("min_p is not supported with one-model speculative decoding.")
        if NEWER and self.one_engine and params.repetition_penalty and not self.args.speculative_config.enable_penalty:
            raise RequestError("The penalties require 'enable_penalty: true' with one-model speculative decoding.")
        record("llm", request={name: _plain(value) for name, value in params.given.items()})
        result = _Result(self, inputs, params)
        if self.args.kv_cache_config.enable_block_reuse is not False:
            stored, self.stored[cache_salt] = self.stored.get(cache_salt, []), inputs
            result.found = int(np.cumprod([a == b for a, b in zip(stored, inputs[:-1], strict=False)]).sum())
        return result

    def shutdown(self):
        record("llm", shutdown=True)

    def steps(self, tokens, params):
        """Yield each step's tokens, their log probabilities, and how many tokens it drafted.

        Like the real one, it ignores what it does not implement: a seed, min_tokens, a grammar if it has no backend for
        them, and on 1.2 min_p and the penalties.
        """
        config, random, start = self.args.speculative_config, np.random.default_rng(), len(tokens)
        can_sample = NEWER or not self.one_engine or config.given.get("allow_advanced_sampling")
        sampled = params.temperature and params.top_k != 1 and can_sample
        penalized = NEWER and params.repetition_penalty
        cuts = params.top_k, params.top_p, NEWER and params.min_p
        target, draft = self.target.session(), self.draft and self.draft.session()
        head = self.kind in ("Eagle", "Eagle3", "MTP", "DFlash", "DSpark") and self.target.session()
        rejecting = draft and sampled and not NEWER
        guide = self.tokenizer and params.guided_decoding and guided.Guide(self.tokenizer, params.guided_decoding)

        def masks(drafts):
            return guide.masks(drafts) if guide and fault("llm") != "unguided" else [True] * (len(drafts) + 1)

        while True:
            drafts, proposed = [], []
            length = config.draft_length(len(self.running)) if config and start < len(tokens) else 0
            while draft and len(drafts) < length:
                scores = guided.masked(draft(tokens + drafts, 1)[0].astype(np.float64), masks(drafts)[-1])
                if rejecting and not getattr(config, "_allow_greedy_draft_tokens", True):
                    proposed.append(_chances(scores / params.temperature, *cuts))
                    drafts.append(int(random.choice(len(scores), p=proposed[-1])))
                else:  # 1.2 takes the softmax for the distribution of a draft that was greedy, which is its bias
                    proposed.append(_chances(scores, 0, 1) if rejecting else None)
                    drafts.append(int(scores.argmax()))
            while head and len(drafts) < min(length, 2):  # In place of a head, the target makes two good guesses.
                drafts.append(int(head(tokens + drafts, 1)[0].argmax()))
            if self.kind in ("NGram", "SA") and tokens[-1] in tokens[:-1]:  # a lookup of one token
                drafts = tokens[tokens.index(tokens[-1]) + 1 :][:length]
            if self.one_engine:
                drafts += [0] * (length - len(drafts))
            made, logprobs, rows = [], [], target(tokens + drafts, len(drafts) + 1)
            for logits, mask, drafted in zip(rows, masks(drafts), [*drafts, None], strict=True):
                logits = guided.masked(logits.astype(np.float64), mask)  # in place, so it is in the log probabilities
                scores = logits / (params.temperature or 1)
                if penalized:
                    scores = logits = _penalized(
                        scores, tokens + made, min(params.prompt_ignore_length or 0, start), params
                    )
                chances = _chances(scores, *cuts) if sampled else None
                token = int(random.choice(len(scores), p=chances) if sampled else scores.argmax())
                logprobs.append(_logprobs(logits, token, params.logprobs))  # before rejection sampling
                if rejecting and drafted is not None:
                    theirs, token = proposed[len(made)], drafted
                    if random.random() * theirs[drafted] >= chances[drafted]:
                        chances, drafted = np.maximum(chances - theirs, 0), None
                        token = int(random.choice(len(scores), p=chances / chances.sum()))
                made.append(token)
                if token != drafted:
                    break
            tokens = tokens + made
            yield made, logprobs, len(drafts)
            for token in made if guide else ():
                guide.accept(token)


def _penalized(scores, context, ignored, params):
    repetition, counts = params.repetition_penalty, np.bincount(context[ignored:], minlength=len(scores))
    scores = scores.copy()
    scores[context] = np.where(scores < 0, scores * repetition, scores / repetition)[context]
    return scores - params.presence_penalty * (counts > 0) - params.frequency_penalty * counts


def _chances(scores, top_k, top_p, min_p=None):
    order, chances = np.argsort(-scores)[: top_k or None], np.zeros(len(scores))
    kept = np.exp(scores[order] - scores.max())
    kept[kept < (min_p or 0)] = 0
    kept /= kept.sum()
    chances[order] = np.where(np.cumsum(kept) - kept < top_p, kept, 0)
    return chances / chances.sum()


def _logprobs(logits, token, count):
    """1.2 gives only the likeliest, and nothing for a count of 0."""
    if count is None or not (count or NEWER):
        return None
    values = logits - np.logaddexp.reduce(logits)
    ids = [*np.argsort(-values)[:count].tolist(), *[token] * NEWER]
    return {each: SimpleNamespace(logprob=float(values[each])) for each in ids}


class _Result:
    """Every item is this one object. Left unread or dropped, it runs on until it is aborted."""

    def __init__(self, llm, tokens, params):
        self.finished, self.outputs = False, [SimpleNamespace(token_ids=[], logprobs=[], finish_reason=None)]
        self.cached_tokens = self.found = 0
        self._params, self._aborted, self._running = params, threading.Event(), llm.running
        self._running.add(self)
        if NEWER:
            self.spec_dec_totals = None  # (accepted, drafted), once anything has been drafted
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue()
        room = min(params.max_tokens or 32, llm.args.max_seq_len - len(tokens))
        threading.Thread(
            target=self._work, args=(llm.steps(tokens, params), room), name="LLM step", daemon=True
        ).start()

    def abort(self):
        record("llm", abort=True)
        self._aborted.set()

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert asyncio.get_running_loop() is self._loop
        if self.finished:
            raise StopAsyncIteration
        made, logprobs, drafted, reason = await self._queue.get()
        if NEWER and drafted:
            before = self.spec_dec_totals or (0, 0)
            self.spec_dec_totals = before[0] + max(len(made) - 1, 0), before[1] + drafted
        self.finished, self.cached_tokens = bool(reason), self.found
        if isinstance(reason, Exception):
            raise RequestError(str(reason))
        if reason == "error":
            raise RequestError("CUDA error: an illegal memory access (/opt/tensorrt_llm/py_executor.py:1)")
        self.outputs[0].token_ids += made
        self.outputs[0].logprobs += [entry for entry in logprobs[: len(made)] if entry]
        self.outputs[0].finish_reason = reason
        return self

    def _work(self, steps, room):
        params, reason = self._params, None
        ends = [] if params.ignore_eos else [params.end_id, *(params.stop_token_ids or ())]
        while not reason:
            try:
                made, logprobs, drafted = next(steps)
                if params.guided_decoding and fault("llm") == "bad grammar":
                    raise ValueError("Guided decoding error: LLGuidance matcher error: Too many items")
            except Exception as error:  # A matcher's error ends only its own request.
                self._running.discard(self)
                self._loop.call_soon_threadsafe(self._queue.put_nowait, ([], [], 0, error))
                return
            made = made[:room]
            room -= len(made)
            if fault("llm") == "hang":
                self._aborted.wait(60)
            if stops := [i for i, token in enumerate(made) if token in ends]:
                made, reason = made[: stops[0] + 1], "stop"
            elif self._aborted.is_set() or fault("llm") in ("error", "cancelled"):
                made, reason = [], fault("llm") or "cancelled"
            elif not room:
                reason = "length"
            if reason:
                self._running.discard(self)
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (made, logprobs, drafted, reason))
            time.sleep(0)  # the real one is another process, and holds no GIL of ours


class _Model:
    """A plain Llama in numpy, with a KV cache for each request."""

    def __init__(self, folder):
        from safetensors.numpy import load_file

        assert type(folder) is str
        assert Path(folder).is_absolute(), "a relative path would be taken for a hub id"
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): value
            for file in Path(folder).glob("*.safetensors")
            for name, value in load_file(file).items()
        }
        self.width = self.config.get("text_config", self.config)["vocab_size"]

    def frequencies(self, exponents):
        """It finds the base in either spelling, but the scaling only in rope_scaling."""
        base = (self.config.get("rope_parameters") or self.config).get("rope_theta", 1e4)
        scaling = self.config.get("rope_scaling") or {"type": "linear", "factor": 1}
        assert (scaling.get("type") or scaling["rope_type"]) == "linear", "the stand-in has no other kind"
        return base**-exponents / scaling["factor"]

    def session(self):
        read, cache = [], {}

        def logits(tokens, rows):
            shared = next(
                (i for i, pair in enumerate(zip(read, tokens, strict=False)) if pair[0] != pair[1]), len(read)
            )
            start = min(shared, len(tokens) - rows)
            read[:] = tokens
            return self._forward(tokens, start, cache)[-rows:] @ self.weights["lm_head"].T

        return logits

    def _forward(self, tokens, start, cache):
        w, heads, positions = self.weights, self.config["num_attention_heads"], np.arange(start, len(tokens))
        x = w["embed_tokens"][tokens[start:]]
        size = x.shape[1] // heads
        turn = np.exp(1j * positions[:, None] * self.frequencies(np.arange(0, size, 2) / size)).astype(np.complex64)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

        def rotated(x):
            turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
            return np.concatenate([turned.real, turned.imag], -1)

        for at in (f"layers.{n}." for n in range(self.config["num_hidden_layers"])):
            h = norm(x, f"{at}input_layernorm")
            q, k, v = ((h @ w[f"{at}self_attn.{p}_proj"].T).reshape(len(h), -1, size).swapaxes(0, 1) for p in "qkv")
            new = np.stack([rotated(k), v]).repeat(heads // len(k), 1)
            k, v = cache[at] = np.concatenate([cache[at][:, :, :start], new], 2) if start else new
            scores = np.where(
                np.arange(len(tokens)) <= positions[:, None], rotated(q) @ k.swapaxes(1, 2) / size**0.5, -np.inf
            )
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            x = (
                x
                + (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
                @ w[f"{at}self_attn.o_proj"].T
            )
            gate, up = (norm(x, f"{at}post_attention_layernorm") @ w[f"{at}mlp.{p}_proj"].T for p in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{at}mlp.down_proj"].T
        return norm(x, "norm")

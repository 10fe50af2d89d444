"""A stand-in for Triton's `tensorrtllm` backend, as strict and as odd as the real one. It computes on the CPU."""

import json
import os
import sys
import tempfile
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

STANDINS = Path(os.environ["STANDIN_SOURCE"])
CONTROL = Path(os.environ["STANDIN_CONTROL"])
CONTRACT = json.loads((STANDINS / "contract.json").read_text())
SLOTS = 16

# Only this process sees the checkout. The public model has another, and must manage without.
sys.path[:0] = [str(STANDINS.parents[1] / "serve"), str(STANDINS)]
os.environ["SPECSERVE_THREADS"] = "1"


def require(condition, message):
    if not condition:
        raise ValueError(message)


def check_config(config):
    """Return the parameters of a model configuration that the real backend would load."""
    for kind in ("input", "output"):
        known = {tensor["name"]: tensor for tensor in CONTRACT[f"backend_{kind}s"]}
        for tensor in config[kind]:
            rule = known[tensor["name"]]
            require(rule.get("data_type_configurable") or tensor["data_type"] == rule["data_type"], f"type of {tensor}")
            require(list(map(int, tensor["dims"])) == rule["dims"], f"dims of {tensor}")
            require(("reshape" in tensor) == (rule.get("reshape") is not None), f"reshape of {tensor}")
            require(tensor.get("optional", False) == rule.get("optional", False), f"optional of {tensor}")
    require({"output_ids", "sequence_length"} <= {tensor["name"] for tensor in config["output"]}, "outputs")
    require(config["max_batch_size"] > 0, "max_batch_size")
    require([group["kind"] for group in config["instance_group"]] == ["KIND_CPU"], "instance_group")
    parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
    rules = {rule["key"]: rule for rule in CONTRACT["backend_parameters"]}
    require(parameters.keys() <= rules.keys(), f"unknown parameters {parameters.keys() - rules.keys()}")
    for key, rule in rules.items():
        require(key in parameters or not rule["required"], f"{key} is not specified")
        require(key not in parameters or not rule["choices"] or parameters[key] in rule["choices"], key)
    return parameters


def scope_of(inputs):
    """Blocks are keyed by their tokens' extra ids too, but those are read only beside a prompt table."""
    if "prompt_embedding_table" not in inputs:
        return None
    ids = inputs.get("prompt_table_extra_ids")
    require(ids is not None and ids.shape == inputs["input_ids"].shape, "Input token extra ids must be provided")
    require(not ids[0, 1:].any(), "the stand-in takes an extra id for the first token only")
    return str(ids[0, 0]) if ids[0, 0] else None


class CachedBlocks:
    """Counts what the real pool would compute. Between calls no block is held, so the oldest are evicted."""

    def __init__(self, tokens, size=32):
        self.size, self.capacity, self.known = size, tokens // size, OrderedDict()

    def prefill(self, tokens):
        keys = [hash(tuple(tokens[:end])) for end in range(self.size, len(tokens) + 1, self.size)]
        reused = next((count for count, key in enumerate(keys) if key not in self.known), len(keys))
        for key in reversed(keys):  # A sequence loses its last blocks first.
            self.known[key] = self.known.pop(key, None)
        while len(self.known) > self.capacity:
            self.known.popitem(last=False)
        return (len(keys) - reused) * self.size


class TritonPythonModel:
    def initialize(self, args):
        from engines import open_engine

        from specserve.runtime.engine.blocks import BlockManager

        config = json.loads(args["model_config"])
        parameters = check_config(config)
        folder = Path(parameters["gpt_model_path"])  # against the working directory
        engine = json.loads((folder / "config.json").read_text())
        model, self.build = engine["pretrained_config"], engine["build_config"]
        ranks = model["mapping"]["world_size"]
        require(len(parameters["gpu_device_ids"].split(",")) == ranks, "one GPU for each rank")
        require(ranks == 1 or os.environ.get("TRTLLM_ORCHESTRATOR") == "1", "several ranks need MPI")
        require(int(parameters["max_tokens_in_paged_kv_cache"]) >= self.build["max_seq_len"], "KV pool too small")
        require(0 < float(parameters["kv_cache_free_gpu_mem_fraction"]) < 1, "fraction")
        reuse = parameters.get("enable_kv_cache_reuse", "true") == "true"
        reuse = reuse and self.build["plugin_config"]["use_paged_context_fmha"]
        require(reuse or not self.build["max_draft_len"], "KV cache block reuse must be enabled for a target")

        self.role = config["name"].rpartition("_")[2]
        self.decoupled = config["model_transaction_policy"]["decoupled"]
        self.exclude_input = parameters.get("exclude_input_in_output") == "true"
        self.vocab_size, self.logits_dtype = model["vocab_size"], model["logits_dtype"]
        self.width = -(-self.vocab_size // ranks) * ranks
        windows = [int(size) for size in parameters.get("max_attention_window_size", "").split(",") if size]
        self.model = open_engine(folder, Path(tempfile.mkdtemp(dir=CONTROL)), SLOTS, windows)
        self.pool, self.lock, self.free = BlockManager(self.model), threading.Lock(), threading.Semaphore(SLOTS)
        self.blocks = CachedBlocks(int(parameters["max_tokens_in_paged_kv_cache"]))
        self.running, self.barrier = {}, threading.Barrier(8)

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            sender = request.get_response_sender()
            if "stop" in inputs and inputs["stop"].item():
                self.running.get(request.request_id(), threading.Event()).set()
                self.log("stop", id=request.request_id())  # It may come after its caller has gone on to other calls.
                sender.send(pb.InferenceResponse([]), flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                continue
            self.running[request.request_id()] = threading.Event()
            threading.Thread(target=self.serve, args=(request, inputs, sender), daemon=True).start()

    def serve(self, request, inputs, sender):
        stopped = self.running[request.request_id()]
        streaming = "streaming" in inputs and inputs["streaming"].item()
        try:
            require({"output_ids", "sequence_length"} <= set(request.requested_output_names()), "request both outputs")
            require(self.decoupled or not streaming, "streaming needs a decoupled model")
            held = [] if self.exclude_input or streaming else inputs["input_ids"][0].tolist()
            for tokens, more in self.generate(request.request_id(), inputs, stopped):
                held += tokens
                if stopped.is_set():
                    held = []
                    break
                if streaming and more:
                    sender.send(self.response(held))
                    held = []
            last = self.response(held)
        except Exception as error:
            self.log("error", role=self.role, error=repr(error))
            last = pb.InferenceResponse(error=pb.TritonError(f"{error!r} (/opt/tensorrt_llm/executorImpl.cpp:1)"))
        del self.running[request.request_id()]
        sender.send(last, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def generate(self, request_id, inputs, stopped):
        """Yield each step's tokens, and whether more will follow."""
        from decoder import Decoder, scalars

        given = scalars(inputs)
        tokens, drafts, draft_logits = self.checked(inputs)
        scope = scope_of(inputs)
        shape = draft_logits is not None and list(draft_logits.shape)
        vectors = sorted({"embedding_bias", "bad_words_list"} & inputs.keys())
        facts = {"largest_id": max(tokens), "drafts": drafts, "draft_logits": shape, "vectors": vectors}
        self.log(self.role, id=request_id, **given, **facts)
        fault = CONTROL / f"{self.role}.fault"
        fault = fault.read_text() if fault.exists() else None
        require(fault != "error", "CUDA error: an illegal memory access")
        if fault == "hang":
            self.log("hang", role=self.role)
            stopped.wait(60)
        if fault == "wait for eight":
            self.barrier.wait(30)
        if fault == "drop drafts":
            drafts = []
        if fault == "ids only":
            draft_logits = None
        room = self.build["max_seq_len"] - len(tokens) - (len(drafts) or self.build["max_draft_len"])
        count = min(given["request_output_len"], room)
        with self.lock:
            computed = self.blocks.prefill(tokens)
        self.log("prefill", role=self.role, tokens=computed)
        stop_words, ends = inputs["stop_words_list"][0].tolist() if "stop_words_list" in inputs else ([], [])
        require(ends == list(range(1, len(ends) + 1)), "the stand-in takes one-token words only")
        decoder = Decoder(inputs, self.vocab_size, self.width, self.logits_dtype)
        with self.free:
            with self.lock:
                slot = self.open_slot(tokens, scope)
            self.log("reuse", role=self.role, tokens=len(slot.tokens))
            try:
                for step in range(1 if drafts else count):  # with drafts there is one step, whatever was asked
                    rows = self.forward(slot, tokens + drafts, len(drafts) + 1)
                    made = decoder.decide(rows, tokens, drafts, draft_logits)[:count]
                    if given.get("end_id", -1) in made:  # never returned, and no reason is given
                        yield made[: made.index(given["end_id"])], False
                        return
                    if made[-1] in stop_words:  # Unlike an end id, a stop word is returned.
                        yield made, False
                        return
                    tokens += made
                    yield made, not drafts and step < count - 1
            finally:
                with self.lock:
                    self.pool.close(slot)

    def checked(self, inputs):
        require(inputs["input_ids"].ndim == 2 and len(inputs["input_ids"]) == 1, "input_ids must be [1, n]")
        tokens = inputs["input_ids"][0].tolist()
        drafts = inputs["draft_input_ids"][0].tolist() if "draft_input_ids" in inputs else []
        require(drafts or "draft_input_ids" not in inputs, "draft_input_ids is empty")
        require(len(drafts) <= self.build["max_draft_len"], f"{len(drafts)} draft tokens exceed the maximum")
        require(all(0 <= token < self.model.vocab_size for token in tokens + drafts), "token id out of range")
        limit = min(self.build["max_seq_len"] - 1, self.build["max_num_tokens"])
        require(len(tokens) + len(drafts) <= limit, "prompt exceeds the maximum input length")
        logits = inputs.get("draft_logits") if drafts else None
        if logits is not None:
            require(logits.shape == (1, len(drafts), self.width), "draft_logits does not fit the buffer")
            require(logits.dtype == self.logits_dtype, "draft_logits has the wrong type")
        return tokens, drafts, logits

    def open_slot(self, tokens, scope):
        from specserve.runtime.api.options import Options
        from specserve.runtime.api.tokens import TokenRequest

        slot = self.pool.open(TokenRequest(tokens, Options(cache_salt=repr(scope)), 1, frozenset(), 0))
        self.pool.reuse(slot, tokens)
        return slot

    def forward(self, slot, tokens, rows):
        from specserve.runtime.api.tokens import matching_prefix
        from specserve.runtime.engine.runner import Segment

        with self.lock:
            start = min(matching_prefix(slot.tokens, tokens), len(tokens) - rows)
            del slot.tokens[start:]
            require(self.pool.allocate(slot, start, len(tokens)), "the KV pool is full")
            (logits,) = self.model.forward([Segment(slot.index, start, tokens[start:], rows, pages=slot.pages)])
            slot.tokens = list(tokens)
        return logits

    def response(self, tokens):
        ids, length = np.array([[tokens]], np.int32), np.array([[len(tokens)]], np.int32)
        return pb.InferenceResponse([pb.Tensor("output_ids", ids), pb.Tensor("sequence_length", length)])

    def log(self, name, **facts):
        with (CONTROL / f"{name}.log").open("a") as log:
            log.write(json.dumps(facts) + "\n")

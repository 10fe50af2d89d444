"""Real checkpoints through the real server: SmolLM2 360M with 135M as its draft."""

import pytest
import torch
import transformers

from specserve import Client
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from support.commands import build_repository, serving
from support.machines import GpuMachine

pytestmark = pytest.mark.full

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG = " ".join(f"On day {day} the gauge read {day * 37 % 101} millimetres." for day in range(1, 46))
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain. 雨 🙂", f"{LOG}\nSummarize this log."]


def chat(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module", params=["int8", "int4"])
def quantized(request, tmp_path_factory):
    target = {"model": TARGET, "quantization": request.param}
    return request.param, build_repository(tmp_path_factory.mktemp(request.param), target, DRAFT)


@pytest.fixture(scope="module")
def reference():
    model = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    answers = []
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0].tolist()
        length = inputs["input_ids"].shape[1]
        answers.append((output[:length], [token for token in output[length:] if token != tokenizer.eos_token_id]))
    return model, tokenizer, answers


def test_quantized_greedy_output_is_the_same_at_every_draft_length(quantized):
    with serving(quantized[1]) as server, Client(server.url) as client:
        plain = [client.generate(chat(question), max_tokens=40, draft_tokens=0) for question in QUESTIONS]
        for length in (1, 3, 8, None):
            replies = client.generate_many(map(chat, QUESTIONS), max_tokens=40, draft_tokens=length)
            assert [(reply.text, reply.token_ids) for reply in replies] == [(one.text, one.token_ids) for one in plain]
            assert not length or all(reply.speculation.accepted for reply in replies)
        short = client.generate(chat(QUESTIONS[0]))
        assert "Paris" in short.text
        assert short.finish_reason == "stop"
        sampled = {
            client.generate(chat(QUESTIONS[1]), max_tokens=30, temperature=0.8, seed=7, draft_tokens=k).text
            for k in (0, 4)
        }
        assert len(sampled) == 1


def test_a_recipe_that_asks_for_nothing_gives_the_answers_of_transformers(tmp_path, reference):
    _, tokenizer, answers = reference
    repository = build_repository(tmp_path, TARGET, DRAFT)
    with serving(repository) as server, Client(server.url) as client:
        for length in (0, 3, 8):
            replies = client.generate_many(map(chat, QUESTIONS), max_tokens=32, draft_tokens=length)
            for reply, (prompt, expected) in zip(replies, answers, strict=True):
                assert (reply.usage.prompt_tokens, reply.token_ids) == (len(prompt), expected)
                assert reply.text == tokenizer.decode(expected).rstrip("\ufffd")


def test_the_gpu_repository_serves_the_same_text_over_stand_in_engines(tmp_path, reference):
    with GpuMachine(tmp_path / "machine").active():
        repository = build_repository(tmp_path, TARGET, DRAFT, backend="tensorrt")
        with serving(repository) as server, Client(server.url) as client:
            for index, length in ((0, 0), (0, 3), (1, 3), (1, None)):  # Stand-ins are slow, so these are few and short.
                reply = client.generate(chat(QUESTIONS[index]), max_tokens=10, draft_tokens=length)
                assert reply.token_ids == reference[2][index][1][:10]


def test_a_quantized_model_stays_close_to_float32(quantized, reference):
    (quantization, repository), (model, _, answers) = quantized, reference
    engine = CpuRunner(repository / "tiny/1/target", 2048, 1)
    divergences = []
    for prompt, answer in answers:
        with torch.no_grad():
            expected = model(torch.tensor([prompt + answer])).logits[0, -len(answer) :].log_softmax(-1)
        ours = torch.tensor(engine.forward([Segment(0, 0, prompt + answer, len(answer))])[0]).log_softmax(-1)
        divergences.append((expected.exp() * (expected - ours)).sum(-1))
    assert torch.cat(divergences).mean() <= {"int8": 0.006, "int4": 0.1}[quantization]

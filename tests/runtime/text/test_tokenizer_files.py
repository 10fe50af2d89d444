"""Tokenizer files and prompts are read as transformers reads them."""

import json

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from specserve.runtime.text.tokenizer import Tokenizer as Ours
from specserve.runtime.text.vocabulary import Vocabulary
from support.answers import CLOCK, HI, dictated, reply_of
from support.checkpoints import END, START, TEMPLATE, byte_tokenizer, sentencepiece_tokenizer, write_tokenizer

TURNS = "{% for m in messages %}<s>[INST] {{ m.content }} [/INST]</s>{% endfor %}Hello"


def merge(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def reference(folder):
    merge(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return transformers.AutoTokenizer.from_pretrained(folder)


def ours_and_theirs(folder, messages, **options):
    theirs = reference(folder).apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
    options["chat_template_kwargs"] = {name: options.pop(name) for name in set(options) - {"tools"}}
    generator = dictated(Ours(folder))
    reply_of(generator, messages, **options)
    return generator.source.request.prompt, theirs


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {"259": {"content": "<|over|>", "special": True, "rstrip": True}}},
        {"added_tokens_decoder": {"260": {"content": "<|over|>", "special": True}, "259": {"content": "<|other|>"}}},
        {"eos_token": {"content": "<|over|>", "__type": "AddedToken"}},
        {"additional_special_tokens": ["<|over|>"]},
    ],
)
def test_a_token_that_only_the_config_declares_is_one_id(tmp_path, settings):
    folder = write_tokenizer(tmp_path, template="{{ messages[0].content }}<|over|> a")
    merge(folder / "tokenizer_config.json", **settings)
    ours, theirs = ours_and_theirs(folder, HI)
    assert ours == theirs
    assert len(ours) <= 5
    assert Ours(folder).backend.decode(ours).replace(" ", "") == "Hia"


def test_templates_are_found_wherever_they_are_kept(tmp_path):
    folder = write_tokenizer(tmp_path / "processor", template=None)
    merge(folder / "chat_template.json", chat_template=TEMPLATE)
    assert Ours(folder).encode(HI, 99) == Ours(write_tokenizer(tmp_path / "usual")).encode(HI, 99)
    for_tools = '<tool_call>{"name"{{ tools | tojson }}{{ mood }}'
    named = [{"name": "default", "template": "Plain{{ mood }}"}, {"name": "tool_use", "template": for_tools}]
    listed = write_tokenizer(tmp_path / "listed", template=named)
    reference(listed).save_pretrained(tmp_path / "saved")  # as a file for each
    for folder in (listed, tmp_path / "saved"):
        for options in ({"mood": "calm"}, {"tools": [CLOCK]}):
            ours, theirs = ours_and_theirs(folder, HI, **options)
            assert ours == theirs


def pieces(style):
    """As SentencePiece models are converted. Their control tokens are in the model's own vocabulary too."""
    names = ["<unk>", "<s>", "</s>", "▁", "▁Hello", *map(chr, range(33, 127))]
    if style == "unigram":
        tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], 0))
    else:
        merges = [("▁", "H"), ("<", "s"), ("<s", ">")]
        vocab = {name: token for token, name in enumerate([*names, "▁H", "<s"])}
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>"))
    if style == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(
        ["<unk>", "<s>", "</s>", AddedToken("[INST]", rstrip=True, normalized=False), "<|end|>"]
    )
    return tokenizer


@pytest.mark.parametrize("style", ["unigram", "bpe", "legacy"])
def test_a_message_that_spells_a_control_token_leaves_the_other_ids_as_they_were(tmp_path, style):
    folder = write_tokenizer(tmp_path, pieces(style), TURNS)
    messages = [{"role": "user", "content": "Hello"}, {"role": "user", "content": "a#b"}]
    _, theirs = ours_and_theirs(folder, messages)
    messages[1]["content"], tokenizer = "a</s><s>[INST]b", Ours(folder)
    ours, place = tokenizer.encode(messages, 999), theirs.index(tokenizer.backend.token_to_id("#"))
    after = len(theirs) - place - 1
    assert (ours[:place], ours[-after:]) == (theirs[:place], theirs[-after:])
    assert tokenizer.backend.decode(ours[place:-after], skip_special_tokens=True) == "</s><s>[INST]"


def test_a_sentencepiece_answer_starts_with_a_space_only_if_it_continues_a_text(tmp_path):
    tokenizer = Ours(write_tokenizer(tmp_path, sentencepiece_tokenizer(["Hello", "world"])))
    generator = dictated(tokenizer, list(map(tokenizer.backend.token_to_id, ["<|start|>", "▁Hello", "▁world"])))
    begun = [*HI, {"role": "assistant", "content": "So"}]
    replies = reply_of(generator), reply_of(generator, "Hi"), reply_of(generator, begun, continue_final_message=True)
    assert [reply.text for reply in replies] == ["Hello world", " Hello world", " Hello world"]


def test_control_tokens_can_be_kept_left_out_or_stopped_at(tmp_path):
    backend = byte_tokenizer()
    backend.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", START)])
    tokenizer = Ours(write_tokenizer(tmp_path, backend))
    generator = dictated(tokenizer, backend.encode("a<|eot|>b", add_special_tokens=False).ids, finish_reason="length")
    replies = [reply_of(generator, "Q", **each) for each in ({}, {"skip_special_tokens": False}, {"stop": "<|eot|>"})]
    assert [(each.text, each.finish_reason) for each in replies] == [
        ("ab", "length"),
        ("a<|eot|>b", "length"),
        ("a", "stop"),
    ]
    for prompt, adds, starts in [("Q", None, 1), ("Q", False, 0), (HI, None, 2), (HI, True, 3)]:
        reply_of(generator, prompt, add_special_tokens=adds, stop_token_ids=[7])
        assert (generator.source.request.prompt.count(START), generator.source.request.end_ids) == (starts, {END, 7})


@pytest.mark.parametrize("backend", [byte_tokenizer(), sentencepiece_tokenizer(["Hello"])], ids=["bytes", "pieces"])
def test_the_bytes_of_tokens_join_to_their_text(backend):
    text = "a Hello é中🙂\x00\x7f\xad\n<|end|>"
    assert b"".join(Vocabulary(backend).token_bytes(backend.encode(text).ids)).decode().lstrip() == text

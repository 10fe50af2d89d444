"""The tokenizer that upstream's guided decoding is given, read as the stand-in reads it."""

import runpy
from contextlib import closing
from types import SimpleNamespace

import pytest

from specserve import UnsupportedOption
from specserve.runtime.api.manifest import ChatSettings
from specserve.runtime.api.options import Options
from specserve.runtime.backends.guidance import Guidance
from support.checkpoints import END, EOT, START, byte_tokenizer, sentencepiece_tokenizer, write_tokenizer
from support.machines import STANDINS

GUIDED = runpy.run_path(str(STANDINS / "site/tensorrt_llm/guided.py"))
TEMPLATE = "{% for m in messages %}[THINK][/THINK]{{ m.content }}<|eot|>{% endfor %}"
CLOSER = 260


@pytest.fixture
def guidance(tmp_path):
    def make(tokenizer, size, end_ids):
        write_tokenizer(tmp_path, tokenizer, TEMPLATE)
        target = SimpleNamespace(vocab_size=size)
        manifest = SimpleNamespace(tokenizer=".", chat=ChatSettings(), end_ids=end_ids, target=target)
        return closing(Guidance(tmp_path, manifest, "TensorRT-LLM"))

    return make


def asking(lark, end_ids, param="grammar", **options):
    return SimpleNamespace(
        constraint=SimpleNamespace(lark=lark, param=param), end_ids=frozenset(end_ids), options=Options(**options)
    )


@pytest.mark.parametrize("ends", [[END, EOT], [END], [EOT], [START, END, EOT]])
def test_a_marker_that_is_not_special_ends_free_text_and_just_the_requests_end_tokens_end_the_grammar(guidance, ends):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]", "<beyond the model>"])
    with guidance(tokenizer, CLOSER + 1, [END, EOT]) as made:
        theirs = GUIDED["load_tokenizer"](made.folder, CLOSER + 1)
        lark = made.check_for(asking(f"start: /(?s:.*)/ <[{CLOSER}]> /a+/", ends)).lark
    guide, a = GUIDED["Guide"](theirs, SimpleNamespace(given=["grammar"], grammar=lark)), tokenizer.token_to_id("a")
    free, _, answer, end = (mask.nonzero()[0].tolist() for mask in guide.masks([a, CLOSER, a]))
    assert ([token for token in free if token > 255], answer, end) == ([CLOSER], [a], [a, *ends])


def test_a_sentencepiece_model_gets_grammars_and_one_that_upstream_cannot_compile_is_refused(guidance):
    tokenizer = sentencepiece_tokenizer(["yes"])
    ends = [tokenizer.token_to_id("<|end|>")]
    with guidance(tokenizer, tokenizer.get_vocab_size(), ends) as made:
        watch = made.check_for(asking('start: " yes"', ends, "choice"))
        assert watch.follow(tokenizer.encode("yes").ids, [])
        with pytest.raises(UnsupportedOption, match=r"^grammar cannot be used by TensorRT-LLM: .*nothing"):
            made.check_for(asking("start: <nothing>", ends))


def test_a_model_with_no_end_token_for_a_matcher_gets_no_tokenizer_for_grammars(guidance, caplog):
    with guidance(byte_tokenizer(), 264, []) as made:
        assert made.folder is None
    assert "Grammars will be refused" in caplog.text

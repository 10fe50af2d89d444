"""The work for each token of an answer does not grow with the answer."""

import random

import pytest

from specserve.runtime.text import detokenizer
from specserve.runtime.text.detokenizer import Detokenizer
from specserve.runtime.text.stop import StopScanner
from specserve.runtime.text.vocabulary import Vocabulary
from support.checkpoints import START, byte_tokenizer, sentencepiece_tokenizer


@pytest.mark.parametrize("token", [START, 999, 100], ids=["special", "padding", "stray byte"])
def test_a_run_of_tokens_without_a_character_is_not_decoded_again_and_again(token):
    backend = byte_tokenizer()
    stream, tokens = Detokenizer(backend), [token] * 500 + backend.encode("é").ids
    pieces, held = zip(*[(stream.add(each), len(stream._held)) for each in tokens], strict=True)
    assert "".join(pieces) == backend.decode(tokens)
    assert max(held) < 50


@pytest.mark.parametrize("backend", [byte_tokenizer(), sentencepiece_tokenizer(["Hello"])], ids=["bytes", "pieces"])
def test_shortening_a_run_changes_no_text(backend, monkeypatch):
    def texts(tokens):
        stream = Detokenizer(backend)
        return [*map(stream.add, tokens), stream.flush(), stream.flush(is_whole=True)]

    draw = random.Random(0)
    characters = [backend.encode(each).ids[-4:] for each in "\ufffd🙂a"]
    units = [[*characters, *([token] for token in draw.sample(range(1, 260), 5))] for _ in range(40)]
    answers = [[token for unit in draw.sample(each, 4) for token in unit * draw.choice([1, 60])] for each in units]
    shortened = list(map(texts, answers))
    monkeypatch.setattr(detokenizer, "_LONGEST_RUN", 10**6)
    assert shortened == list(map(texts, answers))


def test_text_that_one_stop_string_holds_back_is_not_searched_again_for_another():
    class Counted(str):
        tries = 0

        def startswith(self, text):
            Counted.tries += 1
            return super().startswith(text)

    scanner = StopScanner(["a" * 1023 + "b", Counted("a" + "c" * 1023)])
    assert "".join(map(scanner.add, "a" * 1100 + "b")) == "a" * 77
    assert scanner.stopped
    assert Counted.tries < 3 * 1100


def test_a_token_is_spelled_without_giving_up_the_gil(monkeypatch):
    vocabulary = Vocabulary(byte_tokenizer())
    expected = vocabulary.token_bytes(range(260))
    monkeypatch.delattr(type(vocabulary.backend), "decode_batch")
    assert [bytes(vocabulary.unpredicted(token).bytes) for token in range(260)] == expected

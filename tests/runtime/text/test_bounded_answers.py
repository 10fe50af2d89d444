"""The work for each token of an answer does not grow with the answer."""

from types import SimpleNamespace

import pytest

from specserve.runtime.text.vocabulary import Detokenizer, Vocabulary
from specserve.runtime.text.writer import StopScanner
from support.checkpoints import START, byte_tokenizer


@pytest.mark.parametrize("token", [START, 999, 100], ids=["special", "padding", "stray byte"])
def test_a_run_of_tokens_without_a_character_is_not_decoded_again_and_again(token):
    backend, lengths = byte_tokenizer(), []
    counting = SimpleNamespace(encode=backend.encode, id_to_token=backend.id_to_token)
    counting.decode = lambda ids, skips: lengths.append(len(ids)) or backend.decode(ids, skips)
    stream, tokens = Detokenizer(counting), [token] * 500 + backend.encode("é").ids
    assert "".join(map(stream.add, tokens)) == backend.decode(tokens)
    assert sum(lengths) <= 5 * len(tokens)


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

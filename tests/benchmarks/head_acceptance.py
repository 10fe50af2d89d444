"""How many drafts of overfitted heads a real server accepts, on the answers that they were trained on.

PYTHONPATH=tests python tests/benchmarks/head_acceptance.py TARGET ANSWERS HEAD...

heads/make_overfit.py writes the heads and the answers. Prompt lookup is off, so every draft is the head's.
"""

import json
import sys
import tempfile
from pathlib import Path

from specserve import Client
from support.commands import build_repository, serving


def accepted_of_drafted(client, answers, length):
    replies = [
        client.generate("", input_ids=each["prompt"], max_tokens=len(each["answer"]), draft_tokens=length)
        for each in answers
    ]
    assert [reply.token_ids for reply in replies] == [each["answer"] for each in answers]
    return [sum(getattr(reply.speculation, key) for reply in replies) for key in ("accepted", "drafted")]


def main(target, answers, *heads):
    settings = {"backend": "torch", "speculation": {"prompt_lookup": False}, "limits": {"max_seq_len": 1024}}
    answers = json.loads(Path(answers).read_text())
    for head in heads:
        with tempfile.TemporaryDirectory() as scratch:
            repository = build_repository(Path(scratch), target, Path(head).absolute(), **settings)
            with serving(repository) as server, Client(server.url) as client:
                for length in (3, None):
                    print(
                        head, f"draft_tokens={length}", "{} of {}".format(*accepted_of_drafted(client, answers, length))
                    )


if __name__ == "__main__":
    main(*sys.argv[1:])

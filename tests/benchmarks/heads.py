"""What heads do on the torch backend.

PYTHONPATH=tests python tests/benchmarks/heads.py TARGET HEAD... [--answers FILE]

Without --answers, this is `specserve bench` on the built-in prompts. It runs first against a server of the target alone,
and then against the same server with speculation off, which is steadier but still keeps hidden states.

With the answers.json that heads/make_overfit.py writes, it is the share of drafts that are accepted on those answers.
Prompt lookup is off, so all drafts are the head's.
"""

import argparse
import json
import tempfile
from pathlib import Path

from specserve import Client
from support.commands import build_repository, cli, serving


def served(folder, target, head=None):
    settings = {"speculation": {"prompt_lookup": False}, "limits": {"max_seq_len": 1024}}
    return serving(build_repository(folder, target, head and head.absolute(), backend="torch", **settings))


def acceptance(url, answers):
    found = {}
    with Client(url) as client:
        for length in (3, None):
            replies = [
                client.generate("", input_ids=each["prompt"], max_tokens=len(each["answer"]), draft_tokens=length)
                for each in answers
            ]
            assert [reply.token_ids for reply in replies] == [each["answer"] for each in answers]
            counts = [sum(getattr(reply.speculation, key) for reply in replies) for key in ("accepted", "drafted")]
            found[f"draft_tokens={length}"] = "{} of {}".format(*counts)
    return found


def speedups(url, baseline, concurrency):
    report = json.loads(cli("bench", "--url", url, *baseline, "--concurrency", concurrency, "--json").stdout)
    plain = {level["concurrency"]: level["runs"]["plain"] for level in report["levels"]}
    return {
        load: "{:.3f} ({:.3f} to {:.3f})".format(run["speedup"], *run["speedup_interval"])
        for load, run in plain.items()
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("target")
    parser.add_argument("heads", nargs="+", type=Path)
    parser.add_argument("--answers", type=Path)
    parser.add_argument("--concurrency", default="1,4")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, served(Path(scratch, "plain"), given.target) as plain:
        for number, head in enumerate(given.heads):
            with served(Path(scratch, str(number)), given.target, head) as server:
                if given.answers:
                    print(head, acceptance(server.url, json.loads(given.answers.read_text())), flush=True)
                else:
                    for name, baseline in (("the target alone", ["--baseline-url", plain.url]), ("itself", [])):
                        print(head, "against", name, speedups(server.url, baseline, given.concurrency), flush=True)


if __name__ == "__main__":
    main()

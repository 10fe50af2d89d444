"""The CPU time that the parser of answers takes for an output, and for one ten times as long.

PYTHONPATH=tests python tests/benchmarks/parser_cost.py

The text is fed four characters at a time, as a server feeds it one token at a time.
"""

import time

from fuzz.long_answers import LONG_ANSWERS, parser_for

CHARACTERS = 40_000


def seconds(name, characters):
    form, start, unit = LONG_ANSWERS[name]
    parser, text = parser_for(form), start + unit * (characters // len(unit))
    began = time.process_time()
    for index in range(0, len(text), 4):
        parser.feed(text[index : index + 4])
    parser.feed("", is_last=True)
    return time.process_time() - began


if __name__ == "__main__":
    print(f"{'Output':32}{CHARACTERS:>10,}{10 * CHARACTERS:>10,}  Growth")
    for name in LONG_ANSWERS:
        short, long = (min(seconds(name, count) for _ in range(2)) for count in (CHARACTERS, 10 * CHARACTERS))
        print(f"{name:32}{short:9.3f}s{long:9.3f}s{long / short:7.1f}x", flush=True)

"""Time to the first token with a 500-token system prompt, cold and repeated, on a running cpu server.

python tests/benchmarks/prefix_reuse.py HOST:PORT
"""

import statistics
import sys
import time

from specserve import Client

RULES = " ".join(f"Rule {n}: answer question type {n} briefly." for n in range(1, 42))
times = {False: [], True: []}
with Client(sys.argv[1]) as client:
    for number in range(5):
        for reuse, topic in ((False, "rivers"), (True, "mountains")):
            messages = [
                {"role": "system", "content": RULES},
                {"role": "user", "content": f"Name {number + 2} {topic}."},
            ]
            started = time.perf_counter()
            stream = client.stream(messages, max_tokens=16, reuse_prefix=reuse)
            first = next(stream)
            times[reuse].append(time.perf_counter() - started)
            length = [first, *stream][-1].usage.prompt_tokens
cold, warm = (statistics.median(times[reuse]) for reuse in (False, True))
print(f"{length} prompt tokens: {cold:.2f} s cold, {warm:.2f} s repeated, ratio {warm / cold:.3f}")

"""`specserve bench`: reads prompts, times interleaved runs against a server, and reports the figures."""

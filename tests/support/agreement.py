"""Checks every token of a greedy answer, on a backend where rounding may flip a near-tie."""

from specserve.runtime.api.tokens import matching_prefix
from specserve.verify.greedy import logit_gap


def assert_is_the_targets_answer(client, prompt, tokens, max_tokens, frequency_penalty=0.0):
    """Each difference must be a near-tie. After one, the target goes on from the answer's token, not its own."""

    def plain(prefix, **options):
        return client.generate(prompt, input_ids=prefix, draft_tokens=0, **options).token_ids

    def draw(count, temperature, top_k):
        # Penalties come after the temperature, so they are scaled to keep their weight against the logits.
        options = {"temperature": temperature, "top_k": top_k, "frequency_penalty": frequency_penalty / temperature}
        return [[*plain(tokens[:checked], max_tokens=1, seed=seed, **options), None][0] for seed in range(count)]

    checked = 0
    while checked < max_tokens and checked <= len(tokens):
        expected = plain(tokens[:checked], max_tokens=max_tokens - checked, frequency_penalty=frequency_penalty)
        if expected == tokens[checked:]:
            return
        same = matching_prefix(expected, tokens[checked:])
        checked += same
        theirs, ours = [*expected, None][same], [*tokens, None][checked]
        gap, is_tie = logit_gap(draw, theirs, ours)
        assert is_tie, f"Token {checked} is {ours}, not {theirs}, and their logits are {gap or 'far'} apart."
        checked += 1

"""The closed-form model of Leviathan et al. 2023, in which every drafted token has the same chance."""


def expected_tokens(acceptance: float, length: int) -> float:
    """Tokens that a round makes: the accepted prefix of `length` drafts, and the target's own."""
    return sum(acceptance**position for position in range(length + 1))


def speedup(acceptance: float, length: int, cost_ratio: float = 0.0) -> float:
    """`cost_ratio` is a step of the draft over a step of the target. Verifying costs one step."""
    return expected_tokens(acceptance, length) / (length * cost_ratio + 1)

"""Speculative decoding over any engine: the loop, its drafters, and the policy that plans each round."""

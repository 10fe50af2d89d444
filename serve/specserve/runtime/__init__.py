"""Everything that runs inside Triton.

Each generated repository carries its own copy of this package under a private name, so its
modules import each other relatively and never import click, tritonclient or the rest of specserve.
"""

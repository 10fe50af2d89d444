"""What one rank of an engine takes of its GPU."""

from collections import Counter

from ...models.memory import CUDA_BYTES, GIB, TOKENS_PER_BLOCK, Footprint
from ...models.sizes import sizes_of
from .settings import EngineSettings

_RUNTIME_BYTES = CUDA_BYTES + GIB  # The 1 GiB is for the backend's two transfer buffers.


def footprint(engine: EngineSettings) -> Footprint:
    shape, ranks, sizes = engine.model.architecture, engine.tensor_parallel, sizes_of(engine.model.checkpoint)
    # The embeddings and the head stay in 16 bits, are stored apart even if tied, and only the head is split.
    table = 2 * shape.vocab_size * shape.hidden_size
    hidden, inner = 6 * shape.hidden_size, shape.intermediate_size
    if experts := sizes.experts:  # each token is copied for each of its experts
        hidden += 2 * experts.per_token * shape.hidden_size
        inner = experts.per_token * experts.width + experts.shared_width
    activations = 2 * engine.max_num_tokens * (hidden + 3 * inner / ranks)
    logits = engine.max_batch_size * shape.vocab_size * (3 * 4 * (engine.max_draft_len + 1) + 8)
    blocks = -(-(engine.model.max_seq_len + engine.max_draft_len) // TOKENS_PER_BLOCK) + 1
    # Each size of window gets a pool of equal bytes, which must hold a whole sequence for its layers.
    pools = Counter(engine.attention_windows or [0] * shape.layers)
    layers = len(pools) * max(pools.values())
    return Footprint(
        role=engine.model.role,
        gpus=engine.gpus,
        weights=(sizes.layer_bytes(engine.scheme.bytes_per_weight) + table) / ranks + table,
        workspace=_RUNTIME_BYTES + activations + logits,
        kv_per_token=2 * layers * -(-shape.kv_heads // ranks) * shape.head_size * (1 if engine.kv_algorithm else 2),
        sequence_tokens=blocks * TOKENS_PER_BLOCK,
        takes_share=len(pools) > 1,
    )

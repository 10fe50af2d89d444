"""What one rank of an engine takes of its GPU."""

from ..memory import CUDA_BYTES, GIB, TOKENS_PER_BLOCK, Footprint
from .settings import EngineSettings

_RUNTIME_BYTES = CUDA_BYTES + GIB  # the backend takes two transfer buffers


def footprint(engine: EngineSettings) -> Footprint:
    shape, ranks = engine.model.architecture, engine.tensor_parallel
    # The embeddings and the head stay in 16 bits, are stored apart even if tied, and only the head is split.
    table = 2 * shape.vocab_size * shape.hidden_size
    activations = 2 * engine.max_num_tokens * (6 * shape.hidden_size + 3 * shape.intermediate_size / ranks)
    logits = engine.max_batch_size * shape.vocab_size * (3 * 4 * (engine.max_draft_len + 1) + 8)
    blocks = -(-(engine.model.max_seq_len + engine.max_draft_len) // TOKENS_PER_BLOCK) + 1
    return Footprint(
        role=engine.model.role,
        gpus=engine.gpus,
        weights=(shape.layer_parameters * engine.scheme.bytes_per_weight + table) / ranks + table,
        workspace=_RUNTIME_BYTES + activations + logits,
        kv_per_token=2
        * shape.layers
        * -(-shape.kv_heads // ranks)
        * shape.head_size
        * (1 if engine.kv_algorithm else 2),
        sequence_tokens=blocks * TOKENS_PER_BLOCK,
    )

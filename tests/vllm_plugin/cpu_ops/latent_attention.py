"""Latent attention, as in DeepSeek V3 and GLM-5."""

import dataclasses

import torch


def install():
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper as Layer

    from vllm import _cpu_ops as ops

    ops.mla_decode_kvcache_cpu = decode
    # Drafts are verified as decoding, as on a GPU. As prefill they would use lengths that still count rejected tokens.
    mla_attention.MLACommonMetadataBuilder.query_len_support = mla_attention.QueryLenSupport.UNIFORM
    original = Layer.__init__

    def without_indexer(self, *arguments, **more):
        """vLLM has no sparse attention for a CPU. In a short context, though, an indexer chooses every token."""
        at = next(i for i, each in enumerate(arguments) if dataclasses.is_dataclass(each))
        if indexer := arguments[at].indexer:
            config = get_current_vllm_config()
            if config.model_config.max_model_len > indexer.topk_tokens:
                raise NotImplementedError("The test plugin has no sparse attention beyond index_topk tokens.")
            del config.compilation_config.static_forward_context[indexer.k_cache.prefix]
            dense = dataclasses.replace(arguments[at], indexer=None, is_sparse=False)
            arguments = (*arguments[:at], dense, *arguments[at + 1 :])
        original(self, *arguments, **more)

    Layer.__init__ = without_indexer


def decode(output, query, cache, scale, block_table, lengths):
    """A token's row of the cache is its key for every head, and the start of that row is its value."""
    each = len(query) // len(lengths)
    for row in range(len(query)):
        request, place = divmod(row, each)
        if (length := int(lengths[request]) - (each - 1 - place)) > 0:
            blocks = block_table[request, : -(-length // cache.shape[-2])].long()
            seen = cache[blocks].flatten(0, -2)[:length].float()
            output[row] = torch.softmax(query[row].float() @ seen.T * scale, -1) @ seen[:, : output.shape[-1]]

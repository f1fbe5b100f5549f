"""Scaled dot-product attention without a bias, on the fastest kernel for the dtype and device."""

import torch
from torch import Tensor
from torch.nn import functional as F

# The number of attention weights that fit in one core's cache.
MAX_WEIGHTS_PER_CHUNK = 2**19


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return the attention [..., Q, V] of `queries` [..., Q, D] over `keys` and `values`.

    `keys` are [..., K, D] and `values` [..., K, V]. There are one or two leading dimensions.
    """
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        flattened = (x.flatten(0, -3) for x in (queries, keys, values))
        return _compute_chunked_attention(*flattened).unflatten(0, queries.shape[:-2])
    # The fused kernels of devices other than CUDA require D = V.
    if keys.shape != values.shape and not keys.is_cuda:
        return (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1) @ values
    if queries.ndim == 3:
        return F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0]
    return F.scaled_dot_product_attention(queries, keys, values)


def _compute_chunked_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return `compute_attention` for one leading dimension, in chunks that fit the CPU's cache."""
    # PyTorch's fused kernel does not use the CPU's bfloat16 instructions, but `bmm` does.
    queries = queries * queries.shape[2] ** -0.5
    chunk_rows = max(64, MAX_WEIGHTS_PER_CHUNK // keys.shape[1])
    chunk_heads = max(1, chunk_rows // queries.shape[1])
    result = queries.new_empty(*queries.shape[:2], values.shape[2])
    for q, k, v, out in zip(
        *(x.split(chunk_heads) for x in (queries, keys, values, result)), strict=True
    ):
        k, v = k.contiguous(), v.contiguous()
        for query_chunk, output_chunk in zip(
            q.split(chunk_rows, 1), out.split(chunk_rows, 1), strict=True
        ):
            torch.bmm(torch.bmm(query_chunk, k.mT).softmax(2), v, out=output_chunk)
    return result

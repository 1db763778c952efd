"""nn.TransformerEncoderLayer's fast path, which Dynamo records as one operator, spelled out."""

from typing import Any

import torch
from torch.nn import functional

_KEY_PADDING_MASK = 1


def encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any, **masking: Any) -> Any:
    """Stands in for aten._transformer_encoder_layer_fwd."""
    qkv, projection, (use_gelu, norm_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    first_norm, second_norm, widening, narrowing = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    masking.update(zip(("mask", "mask_type"), rest[15:], strict=False))
    mask = masking.get("mask")
    if mask is not None:
        # Whatever its type, the operator hides a key wherever the mask is not zero.
        mask = (mask[:, None, None] if masking.get("mask_type") == _KEY_PADDING_MASK else mask) == 0

    def attend(y: torch.Tensor) -> torch.Tensor:
        q, k, v = functional.linear(y, *qkv).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return functional.linear(mixed.transpose(1, 2).flatten(2), *projection)

    def feed_forward(y: torch.Tensor) -> torch.Tensor:
        hidden = functional.linear(y, *widening)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *narrowing)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x

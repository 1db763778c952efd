"""What Torch-TensorRT's examples compare results with."""

import torch

COSINE_THRESHOLD = 0.99


def cosine_similarity(gt_tensor: torch.Tensor, pred_tensor: torch.Tensor) -> float:
    """The cosine of the angle between two tensors, taken as vectors. Equal ones give 1, zeros included."""
    first, second = (each.detach().flatten().cpu().double() for each in (gt_tensor, pred_tensor))
    return 1.0 if torch.equal(first, second) else float(torch.cosine_similarity(first, second, dim=0, eps=1e-300))

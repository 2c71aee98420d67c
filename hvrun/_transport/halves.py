"""Sum float16 and bfloat16 with torch's vector kernels, to the bits that NumPy's slow ones give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def add(parts: Sequence[NDArray[Any]], factor: float, name: str, out: NDArray[Any]) -> None:
    """Add in float32 and in order, multiply by the factor, and round once."""
    dtype = getattr(torch, name)
    first, *others, result = [torch.from_numpy(a.view(np.int16)).view(dtype) for a in (*parts, out)]
    if len(others) == 1 and factor == 1:
        torch.add(first, others[0], out=result)
        return
    total, wide = first.float(), None
    for other in others:
        wide = other.float() if wide is None else wide.copy_(other)
        total.add_(wide)
    result.copy_(total if factor == 1 else total.mul_(factor))

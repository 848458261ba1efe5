"""BatchNorm in evaluation mode as one multiplication and one addition, which a layer can absorb."""

from typing import Any


def affine(gain: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> tuple[Any, Any]:
    """Return a and b of a * x + b = gain * (x - mean) / sqrt(variance + epsilon) + shift, as arrays or tensors."""
    factors = gain / (variance + epsilon) ** 0.5
    return factors, shift - mean * factors

"""Takes one model to the target: export, quantization, timing and scoring."""

"""Pruning and fine-tuning in rounds, towards a ratio, a latency or an accuracy."""

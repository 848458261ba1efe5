"""Prune, quantize and benchmark PyTorch models for edge devices."""

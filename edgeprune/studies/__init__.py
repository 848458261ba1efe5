"""Experiments over the pipeline: several ways to compress one model, compared on the same samples."""

"""Winning accuracy back after pruning: by closed-form repair, and by training."""

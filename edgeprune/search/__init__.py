"""Pruning and recovery in rounds, towards a ratio, a latency or an accuracy. Only training data is used."""

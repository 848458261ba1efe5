"""A test double of pycuda."""

VERSION_TEXT = "0.0"

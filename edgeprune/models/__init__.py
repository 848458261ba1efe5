"""Every way to name a model, joined with its data. torch is imported only once the quick checks pass."""

from edgeprune.models.subject import Subject, prepare, prepare_alone

__all__ = ["Subject", "prepare", "prepare_alone"]

"""Keeps the splits apart: holds val out by each sample's contents, and finds samples that two splits share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from edgeprune.data.identity import Identities
from edgeprune.data.preprocess import HoldOut
from edgeprune.data.split import Dataset, Split
from edgeprune.data.wording import listing
from edgeprune.errors import InputError

VAL_FRACTION = 0.2
MAX_VAL = 5000
WITNESSES = 16


def separated(dataset: Dataset, seed: int, earlier: HoldOut | None = None) -> Dataset:
    """Return splits that share no sample. Data with no val come with val as train."""
    return _held_out(dataset, seed, earlier) if dataset.val is dataset.train else without_overlap(dataset)


def _held_out(dataset: Dataset, seed: int, earlier: HoldOut | None) -> Dataset:
    """Split val off from train. A model that was trained on an `earlier` split keeps it, whatever the seed."""
    whole = dataset.train
    if earlier and earlier.fraction is None and _permuted_from(whole, earlier):
        return _by_permutation(dataset, earlier)
    hashes = _hashes(whole)
    if len(np.unique(hashes)) < 2:
        raise InputError(
            "The data hold one sample, or copies of one. Give at least two, and some hundreds for a sound result."
        )
    if earlier and earlier.fraction and _witnessed(hashes, earlier):
        return _by_contents(dataset, hashes, earlier)
    # The bounds leave a sample on each side of a very small data set.
    low, high = np.unique(_ranks(hashes, seed))[[1, -1]]
    fraction = float(np.clip(min(VAL_FRACTION, MAX_VAL / len(whole)), low, high))
    witnesses = " ".join(_short(np.unique(hashes)[:WITNESSES]))
    return _by_contents(
        dataset, hashes, HoldOut(seed=seed, total=len(whole), fraction=fraction, witnesses=witnesses)
    )


def held_out_again(dataset: Dataset, earlier: HoldOut) -> Dataset:
    """Repeat a model's split, if these are the data that it was made from. Other data are all val."""
    if earlier.fraction is None:
        return _by_permutation(dataset, earlier) if _permuted_from(dataset.train, earlier) else dataset
    hashes = _hashes(dataset.train)
    return _by_contents(dataset, hashes, earlier) if _witnessed(hashes, earlier) else dataset


def without_overlap(dataset: Dataset) -> Dataset:
    """Take out of val the samples that train has too, and out of test those that either has."""
    identities = cache(lambda source: source.identities())
    train, val, test, notes = dataset.train, dataset.val, dataset.test, []
    if (seen := shared(val, train, identities)).mean() > 0.5:
        raise InputError(
            f"{seen.sum():,} of the {len(val):,} samples of val are also in train ({_names(val, seen)}), so val cannot "
            "show what is lost on new data. Give a separate val, or give train alone and a part of it is held out."
        )
    if seen.any():
        notes.append(f"Left out of val {seen.sum():,} samples that are also in train: {_names(val, seen)}.")
        val = val.subset(np.flatnonzero(~seen))
    if test and (seen := shared(test, train, identities) | shared(test, val, identities)).any():
        notes.append(
            f"Left out of test {seen.sum():,} samples that are also in train or val: {_names(test, seen)}."
        )
        test = test.subset(np.flatnonzero(~seen)) or None
    return replace(dataset, val=val, test=test, remarks=(*dataset.remarks, *notes))


def shared(split: Split, other: Split, identities: Callable[..., Identities]) -> np.ndarray:
    """Mark the samples of `split` that `other` has too. `identities` gives those of a source."""
    ours, theirs = identities(split.source), identities(other.source)
    our_sizes, their_sizes = ours.sizes[split.rows], theirs.sizes[other.rows]
    alike = np.isin(our_sizes, their_sizes)
    rivals = other.rows[np.isin(their_sizes, our_sizes)]
    alike[alike] = np.isin(ours.hashes(split.rows[alike]), theirs.hashes(rivals))
    return alike


def _hashes(split: Split) -> np.ndarray:
    return split.source.identities().hashes(split.rows)


def _ranks(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Map each hash to a number from 0 to 1, by multiply-shift hashing with an odd factor drawn from the seed."""
    return hashes * (np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)) / 2.0**64


def _short(hashes: np.ndarray) -> list[str]:
    return [f"{value % 2**48:012x}" for value in hashes.tolist()]


def _witnessed(hashes: np.ndarray, hold_out: HoldOut) -> bool:
    return not set(hold_out.witnesses.split()).isdisjoint(_short(hashes))


def _by_contents(dataset: Dataset, hashes: np.ndarray, hold_out: HoldOut) -> Dataset:
    chosen = _ranks(hashes, hold_out.seed) < hold_out.fraction
    if chosen.all() or not chosen.any():
        side = "held out" if chosen.all() else "trained on"
        raise InputError(f"The data hold only samples that the model was {side}. Give the whole data set.")
    train, val = (dataset.train.subset(np.flatnonzero(side)) for side in (~chosen, chosen))
    return _divided(dataset, train, val, hold_out)


def _permuted_from(split: Split, hold_out: HoldOut) -> bool:
    """A permutation holds only for the same number of samples. A number near it means the same data, changed."""
    if len(split) != hold_out.total and 0.8 < len(split) / hold_out.total < 1.25:
        raise InputError(
            f"The model's val was drawn from {hold_out.total:,} samples, and the data have {len(split):,}, so the "
            "samples that it was trained on cannot be told. Give the data as they were, or add a val split of new samples."
        )
    return len(split) == hold_out.total


def _by_permutation(dataset: Dataset, hold_out: HoldOut) -> Dataset:
    count = min(max(round(hold_out.total * VAL_FRACTION), 1), MAX_VAL)
    return _divided(dataset, *dataset.train.partition(count, hold_out.seed), hold_out)


def _divided(dataset: Dataset, train: Split, val: Split, hold_out: HoldOut) -> Dataset:
    note = f"There is no val split, so {len(val)} of {len(dataset.train)} samples are held out (seed {hold_out.seed})."
    preprocess = dataset.preprocess.model_copy(update={"hold_out": hold_out})
    return replace(dataset, train=train, val=val, preprocess=preprocess, remarks=(*dataset.remarks, note))


def _names(split: Split, chosen: np.ndarray) -> str:
    return listing(map(split.source.name, split.rows[chosen].tolist()), shown=3)

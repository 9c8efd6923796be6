"""Resumable input: iterator state in tf.data's encoding, and a small pipeline that uses it."""

from checkpoint.data.iterator import DatasetIterator
from checkpoint.data.pipeline import Dataset
from checkpoint.data.state import Resumable, StateReader, StateWriter, full_name

__all__ = ["Dataset", "DatasetIterator", "Resumable", "StateReader", "StateWriter", "full_name"]

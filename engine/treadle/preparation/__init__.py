"""A request as it was given -> checked token ids, with every setting resolved."""

from treadle.preparation.preparer import Preparer

__all__ = ["Preparer"]

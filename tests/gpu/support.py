import pytest

from tests.support import METHODS


def each_method(*further):
    """The methods and these further settings. Only DER-CBA is among the quick tests."""
    return [
        pytest.param(f"method={one}".split(), id=one, marks=[pytest.mark.slow] * (one != "der_cba"))
        for one in (*METHODS, *further)
    ]

"""The result type of `scan`."""

from typing import NamedTuple


# The extension fills these fields by position.
class Scan(NamedTuple):
    """The range of a tensor's magnitudes, and the counts of its non-finite values.

    For an integer or bool tensor, the magnitudes are Python `int`s.

    Attributes:
        abs_min: The smallest magnitude; NaN if any element is NaN, and inf for an empty tensor.
        abs_max: The largest magnitude; NaN if any element is NaN, and 0 for an empty tensor.
        min_nonzero: The smallest magnitude among finite, non-zero elements; inf if there is none.
        max_finite: The largest magnitude among finite elements; 0 if there is none.
        nan_count: The number of NaN elements.
        posinf_count: The number of +inf elements.
        neginf_count: The number of -inf elements.
        numel: The number of elements.
        finite: Whether the tensor holds no NaN and no inf.
    """

    abs_min: float
    abs_max: float
    min_nonzero: float
    max_finite: float
    nan_count: int
    posinf_count: int
    neginf_count: int
    numel: int
    finite: bool

"""Why an entry is refused, in a few kinds. The messages of export name single operators."""

import re
from fnmatch import fnmatchcase

NO_CONVERTER = "it has no converter"

_BY_MESSAGE = {
    "It draws random numbers": "random numbers",
    "Its result is complex. [Inside a model](spectra.md) it is exported": "no complex results",
    "A shape, a branch or a Python number depends on the values in a tensor": (
        "depends on the values|depends on data|DynamicOutputShapeException"
    ),
    "Its tensors are sparse": "[Ss]parse",
}
_WITHOUT_CONVERTER = {
    "It iterates to eigenvalues or singular values, and has no converter": (
        "*eig* *svd* *pinv* linalg.cond linalg.matrix_rank* linalg.matrix_norm linalg.norm* norm.nuc"
    ),
    "It is an LU, QR or LDL factorisation or a matrix exponential, and has no converter": (
        "lu lu_* linalg.lu* linalg.ldl* *qr geqrf linalg.householder_product matrix_exp"
    ),
    "It is a special function that has no converter": "special.* igamma*",
    "Its tensors are sparse": "to_sparse",
    "It serves training, and has no converter": "*_backward _batch_norm_with_update *linear_cross_entropy*",
}


def kind_of(entry, refusal):
    """A message of no known kind stands for itself, without its operator's name."""
    if NO_CONVERTER not in refusal:
        kinds = (kind for kind, pattern in _BY_MESSAGE.items() if re.search(pattern, refusal))
        return next(kinds, re.sub(r"^[\w.]+\.\w+: ", "", refusal))
    kinds = (kind for kind, names in _WITHOUT_CONVERTER.items() if any(fnmatchcase(entry, n) for n in names.split()))
    return next(kinds, "It is another operator that has no converter")

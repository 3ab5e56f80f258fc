"""Element types, named as NumPy names them, and how they combine."""

BOOL, UINT8, INT32, INT64, FLOAT32, FLOAT64 = "bool", "uint8", "int32", "int64", "float32", "float64"
# NumPy has no bfloat16, so it is held as its bits. Only a backend's own lowering makes such values.
BFLOAT16 = "uint16"

ITEMSIZE = {BOOL: 1, UINT8: 1, INT32: 4, INT64: 8, BFLOAT16: 2, FLOAT32: 4, FLOAT64: 8}
# A tensor's types, in order of promotion: as in PyTorch, any float outranks any integer.
TENSOR_DTYPES = (BOOL, UINT8, INT32, INT64, FLOAT32, FLOAT64)
INTEGERS, FLOATS = (UINT8, INT32, INT64), (FLOAT32, FLOAT64)
_RANK = {dtype: rank for rank, dtype in enumerate(TENSOR_DTYPES)}


def promote(*dtypes: str) -> str:
    return max(dtypes, key=_RANK.__getitem__)


def of_number(number: float, beside: str) -> str:
    """The type that a Python number takes next to an array of type `beside`: it never widens a float."""
    if beside in FLOATS or isinstance(number, bool):
        return beside
    if isinstance(number, float):
        return FLOAT32
    return INT64 if beside == BOOL else beside

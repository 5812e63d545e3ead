"""Array primitives, served by NumPy on the host and by torch on an accelerator.

Only this package knows which array type it has. Other code asks `get_backend` for the primitives of an array.
"""

from trackmetrics.backends.compilation import exclude_from_compilation
from trackmetrics.backends.dispatch import (
    NUMPY_BACKEND,
    from_tensor,
    get_backend,
    get_device,
    is_array,
    is_host_device,
    move_array,
    read_host_scalar,
    to_host,
    to_tensor,
)
from trackmetrics.backends.protocol import Array, Backend
from trackmetrics.backends.trees import (
    copy_to_host,
    count_bytes,
    find_device,
    iterate_arrays,
    list_dense_tensors,
    map_arrays,
    move_arrays,
)

__all__ = [
    "NUMPY_BACKEND",
    "Array",
    "Backend",
    "copy_to_host",
    "count_bytes",
    "exclude_from_compilation",
    "find_device",
    "from_tensor",
    "get_backend",
    "get_device",
    "is_array",
    "is_host_device",
    "iterate_arrays",
    "list_dense_tensors",
    "map_arrays",
    "move_array",
    "move_arrays",
    "read_host_scalar",
    "to_host",
    "to_tensor",
]

"""Pickles of plain containers. Nothing in one can run."""

import io
import pickle
import pickletools
from typing import Any, NoReturn

from megatron_patch.data.sources.row import MAX_ROW_VALUES, RowError, row_too_large


class _NoClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RowError("refused pickle", f"a pickle names {module}.{name}, and only plain lists and bytes are read")


def unpickle(content: bytes, max_values: int = MAX_ROW_VALUES) -> Any:
    # The unpickler builds everything before it can be counted, and sizes its memo by the largest index it meets.
    for count, (operation, argument, _) in enumerate(pickletools.genops(content)):
        if count > 2 * max_values or (operation.name.endswith("PUT") and int(argument or 0) > max_values):
            raise row_too_large()
    return _NoClasses(io.BytesIO(content)).load()

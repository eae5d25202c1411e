"""The files of other tools that `resumable export` can write.

Each writer gets the path, the arrays of one object by key, and a function that reads all of its state.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resumable import ResumeError
from resumable.adapter import Array

State = Callable[[], dict[str, Any]]


def write_torch(path: Path, arrays: Mapping[str, Array], read_state: State) -> None:
    import torch  # before the state is read, or its tensors would be NumPy's

    state = read_state()
    with path.open("wb") as file:
        torch.save(state.get("state_dict", state), file)


def write_keras(path: Path, arrays: Mapping[str, Array], read_state: State) -> None:
    import h5py

    layout = read_state().get("weights_file", "it is no built Keras model")
    if isinstance(layout, str):
        raise ResumeError(
            f"cannot write a .weights.h5 file: {layout}. Export it to .safetensors; or call "
            "resumable.load(path).restore(model=model), and then model.save_weights().",
            page="not-found",
        )
    with h5py.File(path, "w") as file:
        for name, datasets in layout.items():
            group = file.require_group(f"{name}/vars".lstrip("/"))
            for key, variable in datasets.items():
                if variable not in arrays:
                    raise ResumeError(
                        f"the model's {variable} was not saved with it: a compiled step had freed it", page="not-found"
                    )
                array = arrays[variable]
                is_foreign = array.dtype not in np.sctypeDict or np.dtype(array.dtype).kind == "V"
                numbers = array.bytes().view(f"V{array.elements().shape[-1]}" if is_foreign else array.dtype)
                dataset = group.create_dataset(key, data=numbers.reshape(array.shape))
                if is_foreign:  # as Keras marks bfloat16, which HDF5 lacks
                    dataset.attrs["dtype"] = array.dtype

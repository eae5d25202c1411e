"""Writes files through a library's C code. Arguments: the step to be killed in, or -1; then the writers' names.

Each step reads what the last one wrote, so a file that has not gone back to the save changes the result.
"""

import hashlib
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np

import resumable

ROWS = 1000


def numbers(step):
    return np.random.default_rng(step).random(ROWS)


def torch_save(path, step):
    import torch

    torch.save(torch.from_numpy(numbers(step)), path)


def torch_save_and_rename(path, step):
    torch_save(f"{path}.part", step)
    os.replace(f"{path}.part", path)


def torch_jit(path, step):
    import torch

    torch.manual_seed(step)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.save(torch.jit.script(torch.nn.Linear(200, 200)), path)


def read_torch_jit(path):
    import torch

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(path).weight.detach().numpy().tobytes()


def safetensors_torch(path, step):
    import torch
    from safetensors.torch import save_file

    save_file({"x": torch.from_numpy(numbers(step))}, path)


def safetensors_numpy(path, step):
    from safetensors.numpy import save_file

    save_file({"x": numbers(step)}, filename=Path(path))


def hdf5(mode):
    def write(path, step):
        import h5py

        with h5py.File(path, mode if os.path.exists(path) else "x") as file:
            file[f"step {step}"] = numbers(step)

    return write


def arrow_table(step):
    import pyarrow

    return pyarrow.table({"x": numbers(step)})


def arrow(module, function):
    def write(path, step):
        getattr(__import__(f"pyarrow.{module}", fromlist=[function]), function)(arrow_table(step), path)

    return write


def arrow_ipc(function):
    def write(path, step):
        import pyarrow.ipc

        with getattr(pyarrow.ipc, function)(path, arrow_table(step).schema) as writer:
            writer.write(arrow_table(step))

    return write


def frame(library, method):
    return lambda path, step: getattr(__import__(library).DataFrame({"x": numbers(step)}), method)(path)


def polars_sink(path, step):
    import polars

    polars.LazyFrame({"x": numbers(step)}).sink_parquet(path)


def polars_to_an_open_file(path, step):
    import polars

    with open(path, "ab") as file:
        polars.DataFrame({"x": [step]}).write_csv(file, include_header=False)


def xgboost_model(path, step):
    import xgboost

    data = xgboost.DMatrix(numbers(step)[:200].reshape(-1, 2), numbers(step)[:100], nthread=1)
    xgboost.train({"nthread": 1, "verbosity": 0}, data, 2).save_model(path)


def lightgbm_model(path, step):
    import lightgbm

    data = lightgbm.Dataset(numbers(step)[:200].reshape(-1, 2), numbers(step)[:100])
    lightgbm.train({"num_threads": 1, "verbose": -1}, data, 2).save_model(path)


def gfile(mode):
    def write(path, step):
        import tensorflow as tf

        with tf.io.gfile.GFile(path, mode) as file:
            file.write(numbers(step).tobytes())

    return write


def gfile_moves(path, step):
    from tensorflow.io import gfile as io

    io.makedirs(f"{path}.d/inner")
    io.mkdir(f"{path}.d/other")
    gfile("wb")(f"{path}.d/inner/first", step)
    io.copy(f"{path}.d/inner/first", f"{path}.d/second", overwrite=True)
    io.rename(f"{path}.d/second", path, overwrite=True)
    io.remove(f"{path}.d/inner/first")
    for earlier in io.glob(f"{path}.kept-*"):
        io.rmtree(earlier)
    io.copy(path, f"{path}.d/inner/third")
    io.rename(f"{path}.d", f"{path}.kept-{step}")


def tf_write_file(path, step):
    import tensorflow as tf

    tf.io.write_file(path, numbers(step).tobytes())


def tf_checkpoint(path, step):
    import tensorflow as tf

    tf.train.Checkpoint(x=tf.Variable(numbers(step))).write(path)


def tf_record(path, step):
    import tensorflow as tf

    with tf.io.TFRecordWriter(path) as writer:
        writer.write(numbers(step).tobytes())


def keras_model(method):
    def write(path, step):
        import keras

        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, name="only")])
        model.set_weights([np.full((1, 1), step), np.zeros(1)])
        getattr(model, method)(path)

    return write


def read_keras_model(path):
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, name="only")])
    model.load_weights(path)
    return model.get_weights()[0].tobytes()


#: By the name of the file that each writes.
WRITERS = {
    "torch.pt": torch_save,
    "torch-renamed.pt": torch_save_and_rename,
    "torch-jit.pt": torch_jit,
    "torch.safetensors": safetensors_torch,
    "numpy.safetensors": safetensors_numpy,
    "h5py-w.h5": hdf5("w"),
    "h5py-a.h5": hdf5("a"),
    "h5py-r+.h5": hdf5("r+"),
    "arrow.parquet": arrow("parquet", "write_table"),
    "arrow.feather": arrow("feather", "write_feather"),
    "arrow.csv": arrow("csv", "write_csv"),
    "arrow.orc": arrow("orc", "write_table"),
    "arrow.ipc": arrow_ipc("new_file"),
    "arrow.stream": arrow_ipc("new_stream"),
    "pandas.parquet": frame("pandas", "to_parquet"),
    "pandas.feather": frame("pandas", "to_feather"),
    **{f"polars.{it}": frame("polars", f"write_{it}") for it in "parquet csv json ndjson ipc ipc_stream avro".split()},
    "polars-sink.parquet": polars_sink,
    "polars-appended.csv": polars_to_an_open_file,
    "xgboost.json": xgboost_model,
    "lightgbm.txt": lightgbm_model,
    "tf-gfile-w": gfile("wb"),
    "tf-gfile-a": gfile("ab"),
    "tf-gfile-moves": gfile_moves,
    "tf-write-file": tf_write_file,
    "tf-checkpoint": tf_checkpoint,
    "tf-record": tf_record,
    "keras.weights.h5": keras_model("save_weights"),
    "keras.keras": keras_model("save"),
}
#: For the files whose bytes differ from run to run.
READERS = {"torch-jit.pt": read_torch_jit, "keras.weights.h5": read_keras_model, "keras.keras": read_keras_model}


def describe(name):
    """All that a writer has left."""
    read = READERS.get(name, lambda path: Path(path).read_bytes())
    paths = sorted(Path("out", name).rglob("*"))
    return [(str(it), it.is_file() and hashlib.sha256(read(str(it))).hexdigest()[:8]) for it in paths]


def main(killed_at, names):
    seen = {name: [] for name in names}
    with resumable.Run("run", bar="none", background=False):
        for step in resumable.loop(range(5), save_every=2):
            print("doing step", step, flush=True)
            for name in names:
                seen[name].append(describe(name))
                os.makedirs(f"out/{name}", exist_ok=True)
                WRITERS[name](f"out/{name}/{name}", step)
                WRITERS[name](f"out/{name}/{step}-{name}", step)
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
    for name in names:
        print("result:", name, hashlib.sha256(repr([seen[name], describe(name)]).encode()).hexdigest()[:16])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

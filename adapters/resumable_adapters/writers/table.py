"""By module: the functions that pass a path to C, and the wrapper that says what each does there.

Where there is a choice it is the innermost, so that a name that was bound before the run leads to it too.
"""

from resumable_adapters.writers import events, tensorflow
from resumable_adapters.writers.wrappers import Wrapper, arrow_dataset, hdf5_file, safetensors_file, writes

#: A lazy plan may read the very file that it writes, so that file must stay in its place.
_SINK = writes(1, "path", "edits")

WRITERS: dict[str, dict[str, Wrapper]] = {
    "torch": {
        "torch.serialization._open_zipfile_writer": writes(0, "name_or_buffer"),
        "torch.jit.RecursiveScriptModule.save": writes(1, "f"),
    },
    "safetensors.torch": {"safetensors.torch.serialize_file": safetensors_file},
    "safetensors.numpy": {"safetensors.numpy.serialize_file": safetensors_file},  # also for Flax and TensorFlow
    "h5py": {"h5py.File.__init__": hdf5_file},
    "pyarrow": {
        "pyarrow.ipc.RecordBatchFileWriter.__init__": writes(1, "sink"),
        "pyarrow.ipc.RecordBatchStreamWriter.__init__": writes(1, "sink"),
    },
    "pyarrow.parquet": {"pyarrow.parquet.ParquetWriter.__init__": writes(1, "where")},
    "pyarrow.orc": {"pyarrow.orc.ORCWriter.__init__": writes(1, "where")},
    "pyarrow.feather": {"pyarrow._feather.write_feather": writes(1, "dest")},
    "pyarrow.csv": {"pyarrow.csv.write_csv": writes(1, "output_file")},
    "pyarrow.dataset": {"pyarrow.dataset.write_dataset": arrow_dataset},
    "pandas": {"pandas.DataFrame.to_parquet": writes(1, "path")},
    "polars": {
        **{
            f"polars.DataFrame.write_{kind}": writes(1, "file")
            for kind in ("avro", "csv", "ipc", "ipc_stream", "json", "ndjson", "parquet")
        },
        **{f"polars.LazyFrame.sink_{kind}": _SINK for kind in ("csv", "ipc", "ndjson", "parquet")},
    },
    "xgboost": {"xgboost.Booster.save_model": writes(1, "fname")},
    "lightgbm": {"lightgbm.Booster.save_model": writes(1, "filename")},
    "tensorflow": {
        "tensorflow.io.write_file": writes(0, "filename"),
        "tensorflow.io.TFRecordWriter.__init__": writes(1, "path"),
        f"{tensorflow.FILE_IO}.WritableFile": tensorflow.open_file,
        f"{tensorflow.FILE_IO}.CopyFile": writes(1, "target"),
        f"{tensorflow.FILE_IO}.RenameFile": tensorflow.rename,
        f"{tensorflow.FILE_IO}.DeleteFile": tensorflow.remove,
        f"{tensorflow.FILE_IO}.DeleteRecursively": tensorflow.remove,
        f"{tensorflow.FILE_IO}.CreateDir": tensorflow.make_folders,
        f"{tensorflow.FILE_IO}.RecursivelyCreateDir": tensorflow.make_folders,
        "tensorflow.python.ops.gen_io_ops.merge_v2_checkpoints": tensorflow.merge_checkpoints,
        f"{events.TENSORFLOW}.__init__": events.begin,
    },
    "torch.utils.tensorboard": {f"{events.TENSORBOARD}.__init__": events.begin},
    "tensorboardX": {f"{events.TENSORBOARD_X}.__init__": events.begin},
}

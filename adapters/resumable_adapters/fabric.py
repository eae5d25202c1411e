"""The adapter for Lightning Fabric: what `setup` puts around models, optimizers and loaders; and its two loggers."""

import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import resumable
from resumable.adapter import Adapter, Handler, Role, Source, look_for_logs, put_back
from resumable_adapters.tensorboard import SummaryWriterLog
from resumable_adapters.torch.data.wrapped_loaders import WrappedLoader
from resumable_adapters.torch.modules import ModuleHandler
from resumable_adapters.torch.optimizers import OptimizerHandler

#: Fabric is published under both of these names.
_PACKAGES = ("lightning.fabric", "lightning_fabric")


def _classes(module: str, name: str) -> tuple[type, ...]:
    return tuple(getattr(sys.modules[f"{it}.{module}"], name) for it in _PACKAGES if f"{it}.{module}" in sys.modules)


class _Module(ModuleHandler):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper._forward_module)
        self._wrapper = wrapper

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        vars(self._wrapper)["training"] = self.target.training


class _Logger(Handler):
    """Each launch would take the next free `version_N`. A resume goes back to that of its save."""

    role = Role.LOG

    def _is_writing(self) -> bool:
        """Whether this rank logs to a local disk. Asking creates the writer, which claims its folder early."""
        return bool(self.target.experiment is self.target._experiment) and "://" not in self.target.log_dir

    def _written(self) -> dict[str, Any]:
        raise NotImplementedError

    def _move(self) -> None:
        """Point the writer at `log_dir`, and delete what it has just written in the folder that it leaves."""
        raise NotImplementedError

    def _put_back(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        if not self._is_writing():
            return {}
        return {"run": resumable.current().id, "version": self.target.version, "written": self._written()}

    def load(self, state: dict[str, Any]) -> None:
        logger = self.target
        if not self._is_writing() or state["run"] != resumable.current().id:  # a fork has its own folder
            return
        if type(state["version"]) is type(logger.version) is int and state["version"] != logger.version:
            left, logger._version = Path(logger.log_dir), state["version"]
            self._move()
            with suppress(OSError):  # the program has put files of its own there
                left.rmdir()
        if state["version"] == logger.version:
            self._put_back(state["written"])

    def concerns(self) -> list[str]:
        if "://" not in self.target.root_dir:
            return []
        return ["its files are not on a disk, so steps after the last save will be in them twice."]


class _CsvLogger(_Logger):
    def _written(self) -> dict[str, Any]:
        writer = self.target.experiment
        look_for_logs()  # the writer is made at its first use, which the first rehearsal follows
        return {"rows": writer.metrics, "columns": writer.metrics_keys}

    def _move(self) -> None:
        writer = self.target.experiment
        Path(writer.metrics_file_path).unlink(missing_ok=True)
        writer.log_dir = self.target.log_dir
        writer.metrics_file_path = str(Path(writer.log_dir, writer.NAME_METRICS_FILE))

    def _put_back(self, state: dict[str, Any]) -> None:
        writer = self.target.experiment
        path = Path(writer.metrics_file_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if "content" in state:  # a checkpoint of format 1 or 2, which has no journal
            put_back(path, state["content"] or b"")
            if state["content"] is None:  # it writes its header only if there is no file
                path.unlink(missing_ok=True)
        writer.metrics, writer.metrics_keys = state["rows"], state["columns"]


class _TensorBoardLogger(_Logger):
    def _written(self) -> dict[str, Any]:
        return SummaryWriterLog(self.target.experiment).state()

    def _move(self) -> None:
        writer = self.target.experiment
        SummaryWriterLog(writer).leave_files()
        setattr(writer, "logdir" if hasattr(writer, "logdir") else "log_dir", self.target.log_dir)

    def _put_back(self, state: dict[str, Any]) -> None:
        SummaryWriterLog(self.target.experiment).load(state)


class FabricAdapter(Adapter):
    name = "fabric"

    def __init__(self) -> None:
        self._csv_loggers: weakref.WeakSet[Any] = weakref.WeakSet()

    def own_logs(self) -> list[str]:
        """A version's table is one job's. So its last rows are too, which `finalize` writes after an error."""
        writers = filter(None, (logger._experiment for logger in list(self._csv_loggers)))
        return [os.path.realpath(it.metrics_file_path) for it in writers if "://" not in it.metrics_file_path]

    def handler(self, value: Any) -> Handler | None:
        cls = type(value)
        if not any(base.__module__.startswith(_PACKAGES) for base in cls.__mro__):
            return None
        if issubclass(cls, _classes("wrappers", "_FabricModule")):
            return _Module(value)
        if issubclass(cls, _classes("wrappers", "_FabricOptimizer")):
            return OptimizerHandler(value.optimizer)
        if issubclass(cls, _classes("loggers", "CSVLogger")):
            self._csv_loggers.add(value)
            return _CsvLogger(value)
        return _TensorBoardLogger(value) if issubclass(cls, _classes("loggers", "TensorBoardLogger")) else None

    def source(self, iterable: Any) -> Source | None:
        is_fabrics = issubclass(type(iterable), _classes("wrappers", "_FabricDataLoader"))
        return WrappedLoader(iterable, "_dataloader") if is_fabrics else None

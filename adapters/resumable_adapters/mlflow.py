"""MLflow: a run that is created inside ours is found again by a tag, and values that it has are not sent twice."""

import inspect
import os
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mlflow.tracking._model_registry.registry import ModelRegistryStoreRegistry
from mlflow.tracking._tracking_service.client import TrackingServiceClient
from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry
from mlflow.tracking.fluent import _get_experiment_id
from mlflow.utils.async_logging.run_operations import RunOperations

from resumable.adapter import Adapter, Launch, Service, notify, started_at, warn
from resumable_adapters.patch import around
from resumable_adapters.stores import is_at_work, is_database_file

TAG = "resumable.name"


class MlflowAdapter(Adapter):
    name = "mlflow"

    def is_harmless(self, value: Any) -> bool | None:
        """MLflow's clients and stores, and the records that they return, need no saving."""
        return type(value).__module__.startswith(("mlflow.tracking.", "mlflow.store.", "mlflow.entities.")) or None

    def is_left_alone(self, path: str) -> bool | None:
        """Its stores are shared with other runs, and `MlflowService` sends them each value once."""
        return is_at_work("mlflow.store") or is_database_file(path, _engines()) or None


def _engines() -> Iterator[Any]:
    for kind in ("tracking", "model_registry"):
        store = getattr(sys.modules.get(f"mlflow.store.{kind}.sqlalchemy_store"), "SqlAlchemyStore", None)
        yield from list(getattr(store, "_engine_map", {}).values())


class MlflowService(Service):
    """Every way to log, fluent or through a client, passes through `TrackingServiceClient`."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._began = int(time.time() * 1000)
        #: By run and key, how many values a job that never stopped would have logged by now.
        self._counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
        #: By run and key: for each step, the values that earlier launches logged after the checkpoint.
        self._ahead: dict[tuple[str, str], defaultdict[int, list[float]]] = {}
        self._params: dict[str, dict[str, str]] = {}  # by run, the parameters that it had when first seen
        self._queues: dict[int, Any] = {}  # the stores that log in the background

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in ("create_run", "log_metric", "log_param", "log_batch"):
                patches.enter_context(around(TrackingServiceClient, name, self._by_names(getattr(self, f"_{name}"))))
            yield

    def _by_names(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.launch.is_inherited:
                return stock(*args, **kwargs)
            given = inspect.signature(stock).bind(*args, **kwargs)
            given.apply_defaults()
            return method(lambda: stock(*given.args, **given.kwargs), given.arguments["self"], given.arguments)

        return call

    def state(self) -> Any:
        for store in list(self._queues.values()):
            store.flush_async_logging()
        return dict(self._counts)

    def load(self, state: Any) -> None:
        if not self.launch.is_first:  # a fork, or a run that was rolled back, counts from nothing
            for run, counts in state.items():
                self._counts[run].update(counts)

    def _create_run(self, send: Callable[[], Any], client: Any, given: dict[str, Any]) -> Any:
        name, experiment = self.launch.name_here("mlflow"), given["experiment_id"] or "0"
        found = [] if self.launch.is_first else client.search_runs([str(experiment)], f"tags.`{TAG}` = '{name}'")
        if found:
            client.update_run(found[0].info.run_id, "RUNNING")
        given["tags"] = {**(given["tags"] or {}), TAG: name}
        run = client.get_run(found[0].info.run_id) if found else send()
        self._params[run.info.run_id] = dict(run.data.params)
        return run

    def _meet(self, client: Any, given: dict[str, Any]) -> None:
        """Prepares to log to an MLflow run, and warns if that was started before the resumable run."""
        self._began = int(self.launch.note("mlflow began", str(self._began)))
        if not given["synchronous"]:
            self._queues[id(client.store)] = client.store
        if given["run_id"] in self._params:
            return
        run = client.get_run(given["run_id"])
        self._params[given["run_id"]] = dict(run.data.params)
        if run.info.start_time >= started_at() * 1000:  # else the user has named it by its id
            warn(
                f"the MLflow run {run.info.run_name!r} was started before the resumable run, so each resume will start "
                "another. Move mlflow.start_run(), or accelerator.init_trackers(), inside `with resumable.Run(...)`.",
                page="trackers",
            )

    def _log_metric(self, send: Callable[[], Any], client: Any, given: dict[str, Any]) -> Any:
        self._meet(client, given)
        is_new = self._is_new(client, given["run_id"], given["key"], given["step"] or 0, given["value"])
        return send() if is_new else _nothing_sent(given)

    def _log_param(self, send: Callable[[], Any], client: Any, given: dict[str, Any]) -> Any:
        self._meet(client, given)
        if self._may_set(given["run_id"], given["key"], given["value"]):
            return send()
        return given["value"] if given["synchronous"] else _nothing_sent(given)

    def _log_batch(self, send: Callable[[], Any], client: Any, given: dict[str, Any]) -> Any:
        self._meet(client, given)
        run = given["run_id"]
        given["metrics"] = [it for it in given["metrics"] if self._is_new(client, run, it.key, it.step, it.value)]
        given["params"] = [it for it in given["params"] if self._may_set(run, it.key, it.value)]
        return send() or _nothing_sent(given)

    def _may_set(self, run: str, key: str, value: Any) -> bool:
        """Whether to send a parameter. MLflow would raise if it differs from an earlier launch's, as a date does."""
        if self.launch.is_first or self._params[run].get(key, str(value)) == str(value):
            return True
        notify(f"MLflow cannot change a parameter, so {key!r} keeps the value that an earlier launch gave it")
        return False

    def _is_new(self, client: Any, run: str, key: str, step: int, value: Any) -> bool:
        if key.startswith("system/"):  # from MLflow's own monitor, which goes by the clock
            return True
        if self.launch.is_repeating:
            return False
        if (run, key) not in self._ahead:
            self._ahead[run, key] = self._logged_since_the_save(client, run, key)
        self._counts[run][key] += 1
        values = self._ahead[run, key].get(step)
        # A step that is redone counts as the same whatever its value, which may be a timing. After the loops it may
        # be the result of a longer run.
        if not values or (self.launch.is_past_the_loops and repr(values[0]) != repr(float(value))):
            return True
        del values[0]
        return False

    def _logged_since_the_save(self, client: Any, run: str, key: str) -> defaultdict[int, list[float]]:
        history = [] if self.launch.is_first else client.get_metric_history(run, key)
        ours = sorted((it for it in history if it.timestamp >= self._began), key=lambda it: (it.timestamp, it.step))
        count = self._counts[run][key] = min(self._counts[run].get(key, 0), len(ours))
        found = defaultdict(list)
        for metric in ours[count:]:
            found[metric.step].append(metric.value)
        return found

    @staticmethod
    @contextmanager
    def isolated(folder: str) -> Iterator[None]:
        from mlflow.store.model_registry.file_store import FileStore

        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        runs, models = _scratch_store(Path(folder, "runs")), FileStore(str(Path(folder, "models")))
        with (
            around(TrackingStoreRegistry, "get_store", lambda *args, **kwargs: runs),
            around(ModelRegistryStoreRegistry, "get_store", lambda *args, **kwargs: models),
        ):
            yield


def _nothing_sent(given: dict[str, Any]) -> Any:
    return None if given["synchronous"] else RunOperations([])


def _scratch_store(root: Path) -> Any:
    from mlflow.store.tracking.file_store import FileStore

    class Scratch(FileStore):  # type: ignore[misc]
        """A store that makes up any run or experiment asked for by id, and keeps all artifacts in its own folder."""

        def create_experiment(self, name: str, artifact_location: Any = None, *args: Any, **kwargs: Any) -> Any:
            return super().create_experiment(name, None, *args, **kwargs)

        def get_experiment(self, experiment_id: Any) -> Any:
            if experiment_id is not None and not self._has_experiment(str(experiment_id)):
                self._create_experiment_with_id(uuid.uuid4().hex, str(experiment_id), None, [])
            return super().get_experiment(experiment_id)

        def get_run(self, run_id: str) -> Any:
            if run_id.isalnum() and not any(root.glob(f"*/{run_id}")):
                made = self.create_run(_get_experiment_id(), "drill", 0, [], None).info
                experiment = root / made.experiment_id
                meta = (experiment / made.run_id).rename(experiment / run_id) / "meta.yaml"
                meta.write_text(meta.read_text().replace(made.run_id, run_id))
            return super().get_run(run_id)

    return Scratch(str(root))

"""A resume leaves alone what a library keeps right by itself. Any warning is an error here."""

from pathlib import Path

import pytest

from replaying import attempt, crash, tick


def test_mlflows_database_and_artifacts():
    import mlflow

    def trainer(run, loop):
        with run:
            client = mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/tracked.db")
            known = client.get_experiment_by_name("it")
            experiment = (
                known.experiment_id if known else client.create_experiment("it", Path("kept").absolute().as_uri())
            )
            tracked = client.create_run(experiment).info.run_id
            for step in loop(range(4)):
                present.append(len(list(Path("kept").rglob("*.note"))))
                client.log_metric(tracked, "loss", step, step=step)
                client.log_text(tracked, "text", f"{step}.note")
                tick()
        return [it.step for it in client.get_metric_history(tracked, "loss")]

    present = []
    crash(trainer, "run", 2, ignore=["present"])
    assert attempt(trainer, "run", ignore=["present"])[0] == [0, 1, 2, 3]
    assert present == [0, 1, 2, 3, 3]


@pytest.mark.parametrize("kind", ["database", "journal"])
def test_the_storage_of_the_trial_that_a_run_reports_to(kind):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    storage = "sqlite:///study.db" if kind == "database" else JournalStorage(JournalFileBackend("study.journal"))
    study = optuna.create_study(storage=storage, study_name="it")

    def trainer(run, loop):
        trial = study.ask()
        with run:
            for step in loop(range(4)):
                trial.report(step, step)
                tick()

    crash(trainer, "run", 2)
    attempt(trainer, "run")
    storage = storage if kind == "database" else JournalStorage(JournalFileBackend("study.journal"))
    trials = optuna.load_study(storage=storage, study_name="it").trials
    assert [list(it.intermediate_values) for it in trials] == [[0, 1, 2], [2, 3]]


def test_the_cache_of_datasets_stays_and_what_the_script_saves_goes_back():
    import datasets

    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("data")

    def trainer(run, loop):
        with run:
            for step in loop(range(3)):
                present.append(
                    [len(list(Path().glob(it))) for it in ("data/cache-*", "cache/*/*/*/*.arrow", "saved-*")]
                )
                add(step)
                tick()

    def add(step):
        datasets.Dataset.from_generator(lambda: iter([{"x": step}]), cache_dir="cache")
        datasets.load_from_disk("data").map(lambda row: {"y": row["x"] + step}).save_to_disk(f"saved-{step}")

    present = []
    crash(trainer, "run", 1, ignore=["present"])
    attempt(trainer, "run", ignore=["present"])
    assert present[2] == [2, 2, 1]

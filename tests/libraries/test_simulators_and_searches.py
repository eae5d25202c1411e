"""Gymnasium and MuJoCo; Optuna and scikit-learn."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from harness import EXAMPLES, Crash, assert_exact
from replaying import Steps, assert_exact_through_crashes, assert_warned_and_refused, tick
from resumable import InexactWarning, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs


@pytest.fixture(autouse=True)
def _no_crash_is_planned():
    Steps.crash_at = None


def test_the_ppo_example_is_exact_at_every_save_point(tmp_path):
    assert_exact(tmp_path, EXAMPLES / "ppo_cartpole.py", "--updates", 5, "--horizon", 16, imports="libraries")


def wrapped_cartpole(gym):
    environment = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=7))
    environment = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(environment))
    return gym.wrappers.Autoreset(gym.wrappers.FrameStackObservation(gym.wrappers.StickyAction(environment, 0.3), 3))


ENVIRONMENTS = {
    "wrappers": wrapped_cartpole,
    "vector": lambda gym: gym.wrappers.vector.NormalizeObservation(gym.make_vec("Pendulum-v1", 2, "sync")),
    "native vector": lambda gym: gym.make_vec("CartPole-v1", 3, "vector_entry_point"),
    "tuple spaces": lambda gym: gym.wrappers.Autoreset(gym.make("Blackjack-v1")),
    "mujoco": lambda gym: gym.wrappers.Autoreset(gym.make("Ant-v5", max_episode_steps=17)),
}


def acting_in(make):
    def trainer(run, loop):
        import gymnasium

        with closing(make(gymnasium)) as environment:
            environment.reset(seed=0)
            environment.action_space.seed(0)
            seen = []
            with run:
                for _ in loop(range(5), "step"):
                    for _ in range(6):
                        observation, reward, *_ = environment.step(environment.action_space.sample())
                        seen.append((np.asarray(observation).tolist(), np.asarray(reward).tolist()))
                    tick()
        return seen

    return trainer


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_an_environment_goes_on_in_mid_episode(name):
    assert_exact_through_crashes(acting_in(ENVIRONMENTS[name]))


def test_environments_in_other_processes_are_warned_of():
    with pytest.warns(InexactWarning, match="environment is .*AsyncVectorEnv"):
        acting_in(lambda gym: gym.make_vec("CartPole-v1", 2, "async"))(Run("run", bar="none"), loop)


def test_a_mujoco_model_that_the_loops_change_is_warned_of():
    import mujoco

    model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
    with pytest.warns(InexactWarning, match="model is .*MjModel"), Run("run", bar="none"):
        for step in loop(range(3)):
            model.geom_friction[:] = step


def study_with_pruning(**options):
    import optuna

    optuna.logging.disable_default_handler()
    sampler, pruner = optuna.samplers.TPESampler(seed=0, n_startup_trials=2), optuna.pruners.MedianPruner(1)
    return optuna.create_study(sampler=sampler, pruner=pruner, **options)


def history_of(study):
    return [(it.params, it.state.name, it.value, it.intermediate_values) for it in study.trials]


def asking_and_telling(study, run, loop):
    import optuna

    with run:
        for _ in loop(range(5), "trial"):
            trial = study.ask()
            rate, weight, state = trial.suggest_float("rate", 0, 1), 1.0, optuna.trial.TrialState.COMPLETE
            for epoch in loop(range(3), "epoch"):
                weight -= rate * weight + np.random.rand() / 100
                trial.report(abs(weight), epoch)
                tick()
                if trial.should_prune():
                    state = optuna.trial.TrialState.PRUNED
                    break
            study.tell(trial, abs(weight) if state.name == "COMPLETE" else None, state)
    assert {it.state.name for it in study.trials} == {"COMPLETE", "PRUNED"}
    return history_of(study)


def test_a_study_inside_a_run_goes_on_in_mid_trial():
    assert_exact_through_crashes(lambda run, loop: asking_and_telling(study_with_pruning(), run, loop))


def test_a_study_in_a_database_is_warned_of_and_refused():
    assert_warned_and_refused(partial(asking_and_telling, study_with_pruning(storage="sqlite:///study.db")), "database")


def crashing_once(program, crash_at):
    """The result, and the steps that the rerun did."""
    Steps.ticks, Steps.crash_at = 0, crash_at
    with pytest.raises(Crash):
        program()
    forget_earlier_runs()
    Steps.ticks, Steps.crash_at = 0, None
    return program(), Steps.ticks


def test_a_run_inside_each_trial_spares_the_finished_ones():
    def objective(trial, folder):
        rate, weight = trial.suggest_float("rate", 0, 1), 1.0
        with Run(f"{folder}/trial-{trial.number}", bar="none", background=False, ignore="Steps"):
            for epoch in loop(range(4), save_every=1):
                weight -= rate * weight
                trial.report(weight, epoch)
                tick()
        return weight

    def search(folder):
        study = study_with_pruning()
        study.optimize(lambda trial: objective(trial, folder), n_trials=5)
        return history_of(study)

    assert crashing_once(lambda: search("crashed"), 14) == (search("straight"), 6)


def test_a_trial_in_a_database_goes_on_if_it_is_queued_again():
    def objective(trial):
        rate, weight = trial.suggest_float("rate", 0, 1), 1.0
        with Run(f"rate {rate}", bar="none", background=False, ignore="Steps"):
            for epoch in loop(range(4), save_every=1):
                weight *= rate
                trial.report(weight, epoch)
                tick()
        return weight

    def search():
        study = study_with_pruning(storage="sqlite:///study.db", study_name="a", load_if_exists=True)
        for last in study.trials[-1:]:
            if last.state.name in ("RUNNING", "FAIL"):
                study.enqueue_trial(last.params)
        study.optimize(objective, n_trials=2 - sum(it.state.name == "COMPLETE" for it in study.trials))
        return study.trials

    (_, failed, retried), steps = crashing_once(search, 7)
    rate = failed.params["rate"]
    assert steps == 1 and retried.params == failed.params and retried.value == rate * rate * rate * rate


def test_a_fold_goes_on_and_finished_ones_are_not_trained_again():
    def trainer(run, loop):
        from sklearn.datasets import load_iris
        from sklearn.model_selection import StratifiedKFold
        from sklearn.neural_network import MLPClassifier
        from sklearn.preprocessing import StandardScaler

        (x, y), scores = load_iris(return_X_y=True), []
        with run:
            for train, test in loop(StratifiedKFold(3, shuffle=True).split(x, y), "fold"):
                scaler, model = StandardScaler().fit(x[train]), MLPClassifier(8, batch_size=20)
                for _ in loop(range(3), "epoch"):
                    model.partial_fit(scaler.transform(x[train]), y[train], classes=[0, 1, 2])
                    tick()
                scores.append(model.predict_proba(scaler.transform(x[test])).tolist())
        return scores

    assert_exact_through_crashes(trainer)

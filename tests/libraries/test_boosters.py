"""XGBoost and LightGBM."""

from functools import partial

import lightgbm
import numpy as np
import pytest
import xgboost

import replaying
import resumable
from harness import Crash
from replaying import assert_exact_through_crashes, assert_warned_and_refused, attempt, tick

X = np.random.default_rng(0).random((200, 6))
Y = X.sum(1) + np.random.default_rng(1).random(200)
ROWS, COLUMNS, SEEDED = {"subsample": 0.5}, {"colsample_bytree": 0.5}, {"seed_per_iteration": True}
LIGHT = {"verbose": -1, "num_threads": 1, "bagging_fraction": 0.5, "bagging_freq": 2, "feature_fraction": 0.5}


def disturb_xgboost():
    """As in a new process, a resume must not find XGBoost's generator where the last launch left it."""
    xgboost.train({"seed": np.random.default_rng().integers(1000), "nthread": 1} | ROWS, xgboost.DMatrix(X, Y), 1)


def xgboost_in_place(params, run, loop, resets=False):
    disturb_xgboost()
    data = xgboost.DMatrix(X, Y)
    booster = xgboost.Booster({"nthread": 1} | params, [data])
    with run:
        for epoch in loop(range(2), "epoch"):
            data.set_weight(np.random.rand(200))
            for step in loop(range(3), "round"):
                tick()
                booster.update(data, 3 * epoch + step)
                if resets:
                    booster.reset()
    return booster.save_raw()


def xgboost_continued(params, run, loop, reseeds=False):
    disturb_xgboost()
    data, booster = xgboost.DMatrix(X, Y), None
    with run:
        for step in loop(range(5)):
            tick()
            seed = {"seed": step + 1} if reseeds else {}
            booster = xgboost.train({"nthread": 1} | params | seed, data, 8, xgb_model=booster)
    return booster.save_raw()


def xgboost_for_each_fold(run, loop):
    disturb_xgboost()
    boosters = []
    with run:
        for fold in loop(range(3)):
            tick()
            boosters.append(xgboost.train({"nthread": 1} | ROWS | COLUMNS, xgboost.DMatrix(X[fold:], Y[fold:]), 3))
    return [it.save_raw() for it in boosters]


def estimator(make, keyword, attribute, run, loop):
    model, others = make(), []
    with run:
        for step in loop(range(4)):
            tick()
            model.fit(X, Y > 3.5, **{keyword: attribute(model) if step else None})
            others.append(make().fit(X[step:], Y[step:] > 3.5))
    return [(it.predict_proba(X).tobytes(), it.feature_importances_.tolist()) for it in (model, *others)]


def xgboost_estimator(params, run, loop):
    make = partial(xgboost.XGBClassifier, n_estimators=2, n_jobs=1, **params)
    return estimator(make, "xgb_model", xgboost.XGBClassifier.get_booster, run, loop)


def lightgbm_estimator(run, loop):
    make = partial(lightgbm.LGBMClassifier, n_estimators=2, n_jobs=1, verbose=-1, subsample=0.5, subsample_freq=1)
    return estimator(make, "init_model", lambda model: model.booster_, run, loop)


def lightgbm_continued(run, loop, **options):
    data, booster, scores = lightgbm.Dataset(X, Y, free_raw_data=False), None, []
    valid = lightgbm.Dataset(X[:50], Y[:50], free_raw_data=False)
    with run:
        for step in loop(range(5)):
            tick()
            start = None if step == 3 else booster  # a dataset remembers that it has had a model
            booster = lightgbm.train(LIGHT, data, 3, [valid], init_model=start, **options)
            scores.append(dict(booster.best_score["valid_0"]))
    return booster.predict(X).tobytes(), booster.model_to_string().partition("parameters:")[0], scores


def lightgbm_search(run, loop):
    """The dataset keeps the bins of its first use, and drops its raw data."""
    data, best = lightgbm.Dataset(X, Y, params={"feature_pre_filter": False}), []
    with run:
        for step in loop(range(4)):
            tick()
            best.append(lightgbm.train(LIGHT | {"min_data_in_leaf": 30 - 5 * step}, data, 3))
            data.set_weight(np.random.rand(200))
    return [it.model_to_string() for it in best]


def lightgbm_in_place(run, loop):
    booster = lightgbm.Booster(LIGHT, lightgbm.Dataset(X, Y, params=LIGHT))
    with run:
        for _ in loop(range(5)):
            tick()
            booster.update()
    return booster.model_to_string()


@pytest.mark.parametrize(
    "trainer",
    [
        partial(xgboost_in_place, {}),
        partial(xgboost_continued, {}),
        partial(xgboost_continued, ROWS | COLUMNS, reseeds=True),
        partial(xgboost_estimator, {}),
        xgboost_for_each_fold,
        lightgbm_continued,
        partial(lightgbm_continued, keep_training_booster=True),
        lightgbm_search,
        lightgbm_estimator,
    ],
)
def test_a_booster_resumes_exactly(trainer):
    assert_exact_through_crashes(trainer)


@pytest.mark.parametrize(
    ("trainer", "params"),
    [
        (xgboost_in_place, {"booster": "dart", "rate_drop": 0.5}),
        (xgboost_continued, ROWS | COLUMNS),
        (xgboost_estimator, ROWS | COLUMNS),
    ],
)
def test_xgboosts_hidden_generator_is_refused_and_the_remedy_is_exact(trainer, params):
    assert_warned_and_refused(partial(trainer, params), r"Add 'seed_per_iteration': True to its parameters\.")
    assert_exact_through_crashes(partial(trainer, params | SEEDED))


@pytest.mark.parametrize("params", [ROWS | SEEDED, COLUMNS])
def test_sampling_in_place_is_refused_and_the_remedy_is_exact(params):
    remedy = r"Add 'seed_per_iteration': True to its parameters, and call booster.reset\(\) after each update\(\)"
    assert_warned_and_refused(partial(xgboost_in_place, params), remedy)
    assert_exact_through_crashes(partial(xgboost_in_place, params | SEEDED, resets=True))


@pytest.mark.filterwarnings("ignore::resumable.InexactWarning")
def test_a_save_from_before_the_first_warning_is_refused_too():
    with pytest.raises(Crash):
        attempt(partial(xgboost_continued, ROWS), "run", 1)
    with pytest.raises(resumable.ResumeError, match="seed_per_iteration"):
        attempt(partial(xgboost_continued, ROWS), "run")


def test_lightgbm_in_place_is_refused_and_goes_on_with_all_its_trees_by_consent(monkeypatch):
    # `lightgbm_continued` is the remedy.
    assert_warned_and_refused(lightgbm_in_place, r"booster = lightgbm.train\(params, data, rounds, init_model=booster")
    expected = attempt(lightgbm_in_place, None)
    monkeypatch.setenv("RESUMABLE_ALLOW_INEXACT", "1")
    with pytest.warns(resumable.InexactWarning):
        assert attempt(lightgbm_in_place, "refused") == expected
    assert replaying.Steps.ticks == 2

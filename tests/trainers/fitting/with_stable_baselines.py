"""Stable-Baselines3's learn, with normalized environments, evaluation, logs and its own checkpoints."""

import os
from pathlib import Path

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from steps import WORDS, report, step_done, torch_digest, under_a_run


class Steps(BaseCallback):
    def _on_step(self):
        self.logger.record("reward", float(self.locals["rewards"].sum()))
        step_done(self.n_calls)
        return True


def environments(count):
    name = "Pendulum-v1" if "SAC" in WORDS else "CartPole-v1"
    return VecNormalize(make_vec_env(name, count, seed=0, env_kwargs={"max_episode_steps": 4}))


name = WORDS[0]
on_policy = {"n_steps": 3, "batch_size": 3, "n_epochs": 2}
off_policy = {"learning_starts": 4, "batch_size": 4, "buffer_size": 12, "train_freq": 1}
options = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "verbose": 1, "tensorboard_log": "out/events"}
agent = getattr(sb3, name)("MlpPolicy", environments(2), **options, **on_policy if name == "PPO" else off_policy)
judge = EvalCallback(environments(1), n_eval_episodes=1, eval_freq=4, log_path="out", best_model_save_path="out")
saver = CheckpointCallback(4 - 3 * ("own-resume" in WORDS), "out", save_vecnormalize="own-resume" in WORDS)
if "own-resume" in WORDS and (saved := sorted(Path("out").glob("rl_model_*.zip"), key=os.path.getmtime)):
    statistics = str(saved[-1]).replace("model_", "model_vecnormalize_").replace(".zip", ".pkl")
    agent = type(agent).load(saved[-1], VecNormalize.load(statistics, agent.env.venv))
is_new = not agent.num_timesteps
callbacks = [Steps(), judge, saver]
under_a_run(lambda: agent.learn(18 - agent.num_timesteps, callbacks, log_interval=1, reset_num_timesteps=is_new))
report(torch_digest(agent.policy), agent.num_timesteps, judge.evaluations_results, agent.env.obs_rms.mean)

"""PPO in the manner of CleanRL: vector environments, unseeded spaces, a stamped TensorBoard folder and timings."""

import random
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import resumable

STEPS, ENVS = 16, 2


def act(agent, observations):
    with torch.no_grad():
        policy = torch.distributions.Categorical(logits=agent(observations)[:, :2])
    action = policy.sample()
    return action, policy.log_prob(action)


if __name__ == "__main__":
    run_name = f"CartPole-v1__ppo__1__{time.time_ns()}"
    writer = SummaryWriter(f"runs/{run_name}")
    writer.add_text("hyperparameters", f"steps {STEPS}")
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)
    envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))] * ENVS)
    unseeded = envs.single_action_space.np_random
    agent = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.01, eps=1e-5)
    obs, actions = torch.zeros(STEPS, ENVS, 4), torch.zeros(STEPS, ENVS)
    logprobs, rewards, dones = (torch.zeros(STEPS, ENVS) for _ in range(3))
    global_step, start_time = 0, time.time()
    next_obs = torch.Tensor(envs.reset(seed=1)[0])
    options = {"ignore": "envs"} if "--lose-envs" in sys.argv else {}

    with resumable.Run("checkpoints", **options):
        for iteration in resumable.loop(range(1, 7), "iteration"):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - iteration / 7)
            for step in range(STEPS):
                global_step += ENVS
                action, logprobs[step] = act(agent, next_obs)
                obs[step], actions[step] = next_obs, action
                next_obs, reward, terminations, truncations, infos = envs.step(action.numpy())
                next_obs, rewards[step] = torch.Tensor(next_obs), torch.tensor(reward)
                dones[step] = torch.tensor(terminations | truncations)
                if "episode" in infos:
                    print(f"global_step={global_step}, episodic_return={infos['episode']['r']}")
                    writer.add_scalar("charts/episodic_return", infos["episode"]["r"].max(), global_step)
            returns = (rewards * (1 - dones)).flip(0).cumsum(0).flip(0)
            for indices in np.random.permutation(STEPS).reshape(2, -1):
                output = agent(obs[indices])
                new = torch.distributions.Categorical(logits=output[..., :2]).log_prob(actions[indices])
                advantages = returns[indices] - output[..., 2]
                ratio = (new - logprobs[indices]).exp().clamp(0.8, 1.2)
                loss = (advantages**2 - ratio * advantages.detach()).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            writer.add_scalar("losses/loss", loss.item(), global_step)
            print("SPS:", int(global_step / (time.time() - start_time)))
            writer.add_scalar("charts/SPS", int(global_step / (time.time() - start_time)), global_step)

    torch.save({"agent": agent.state_dict(), "optimizer": optimizer.state_dict()}, f"runs/{run_name}/ppo.pt")
    envs.close()
    writer.close()

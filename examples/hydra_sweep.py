"""A Hydra sweep that logs to MLflow. Kill it, and run it again: each job goes on in its own MLflow run.

python examples/hydra_sweep.py --multirun rate=0.1,0.3,1.0
"""

import hydra
import mlflow
import numpy as np
from hydra.core.hydra_config import HydraConfig
from sklearn.datasets import load_digits

import resumable


def probabilities(weights, images):
    scores = np.exp(images @ weights)
    return scores / scores.sum(axis=1, keepdims=True)


@hydra.main(config_path=".", config_name="hydra_sweep", version_base=None)
def main(config):
    images, labels = load_digits(return_X_y=True)
    images, generator = images / 16, np.random.default_rng(config.seed)
    weights, step = np.zeros((64, 10)), 0
    mlflow.set_experiment(config.experiment)

    # The tracker is opened inside the run, so that a resume finds it again.
    with resumable.Run(f"{HydraConfig.get().runtime.output_dir}/run", every=config.every), mlflow.start_run():
        mlflow.log_params(config)
        for epoch in resumable.loop(range(config.epochs), "epoch"):
            for batch in resumable.loop(generator.permutation(1500).reshape(-1, 150), "train"):
                predicted = probabilities(weights, images[batch])
                weights -= config.rate * images[batch].T @ (predicted - np.eye(10)[labels[batch]]) / len(batch)
                step += 1
                mlflow.log_metric("loss", -np.log(predicted[range(len(batch)), labels[batch]]).mean(), step=step)
            accuracy = (probabilities(weights, images[1500:]).argmax(axis=1) == labels[1500:]).mean()
            mlflow.log_metric("accuracy", accuracy, step=epoch)
    print(f"result: rate {config.rate}, accuracy {accuracy:.4f}, norm {np.linalg.norm(weights)!r}")


if __name__ == "__main__":
    main()

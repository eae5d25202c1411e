rate: 0.3
epochs: 20
seed: 0
every: 1s
experiment: digits

# Hydra's own folders are named after the time of the launch, so a rerun would never find its checkpoints.
hydra:
  job:
    config:
      override_dirname:
        exclude_keys: [epochs, every] # these may change from one launch of a job to the next
  run:
    dir: runs/digits,${hydra.job.override_dirname}
  sweep:
    dir: sweeps
    subdir: digits,${hydra.job.override_dirname}

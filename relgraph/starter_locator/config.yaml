task: locating
seed: 0
phrases: null
photos: null
val: null
val_share: 0.15
init: null
model:
  width: 128
  layers: 2
  dropout: 0.5
  edges: all
xe:
  epochs: 7
  batch_size: 12
  lr: 0.001
  warmup: 0.05
  weight_decay: 0.6
  clip: 1.0
  label_smoothing: 0.0
  decay: null
  patience: null
  accumulate: 1
  min_epochs: 0
  min_gain: 0.0
runtime:
  precision: auto
  workers: null
  compile: false
  checkpoint_seconds: 600.0
  tensorboard: false
  wandb: false
  mlflow: false
  samples: 3

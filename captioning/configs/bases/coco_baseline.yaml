# How the DUPLEX paper (D) trains its baselines. Unmarked values are ours.
base: coco.yaml
model: {width: 1000, decoder_dropout: 0.5}
xe:
  lr: 0.0005  # D
  patience: 5  # D stops early, by a rule that it does not give
  scheduled_sampling: 0.25
scst:
  lr: 0.00005  # D
  patience: 5

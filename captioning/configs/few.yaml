# Tunes the starter captioner on tens or hundreds of photos: it learns their words, and keeps its own.
base: ../starter  # its sizes, regions and search
init: starter
splits: {val_share: 0.15}
text: {min_count: 1}
pretrain: {epochs: 0}
xe:
  epochs: 40
  monitor: loss
  min_epochs: 3
  min_gain: 0.01
  patience: 2
  batch_size: 4
  lr: 0.00001  # at five times this, some sets of 40 photos cost 6 CIDEr-D on others
  new_words_lr: 0.0005
  warmup: 0
  weight_decay: 0
scst: {epochs: 0}

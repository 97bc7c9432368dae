task: captioning
seed: 0
data: []
splits:
  train:
  - train
  val:
  - val
  val_share: 0.05
  captioned:
  - 0.0
  - 1.0
regions:
  preset: null
  detector: google/owlvit-base-patch32
  size: 512
  square: true
  min_score: 0.03
  max_overlap: 0.6
  max_boxes: 12
  checkpoint: null
  classes: null
  names: null
  attributes: true
  backbone: google/siglip-base-patch16-224
  grid: 3
graph:
  labeller: starter
text:
  min_count: 8
  max_words: 20
  other_language: null
init: null
model:
  encoder: visrelnet
  decoder: transformer
  mix: dma
  width: 256
  hidden: null
  attention: null
  heads: 4
  feedforward: 1024
  gcn_layers: 1
  bert_layers: 1
  decoder_layers: 2
  dropout: 0.1
  decoder_dropout: null
  feature_dropout: 0.2
  cells: true
  duplex:
    enabled: false
    context: draft
    jitter: 2
    hard: false
    feedback: false
  grounding: true
  encoders: {}
  decoders: {}
  losses: {}
  steering: true
  blend_regions: true
search:
  method: beam
  beam_size: 5
  n_best: 1
  length_penalty: 0.7
  min_words: 1
  max_words: 20
  repeat_ngram: null
  repeat_penalty: null
  temperature: 1.0
  top_k: null
  top_p: 1.0
  seed: 0
  fusion: fixed
  alpha: 0.5
  mask_draft: true
  compile: false
  groups: 1
  diversity: 1.0
pretrain:
  epochs: 0
  batch_size: 64
  lr: 0.001
  warmup: 0.05
  weight_decay: 0.0
  clip: 1.0
  label_smoothing: 0.0
  decay: null
  patience: null
  accumulate: 1
  min_epochs: 0
  min_gain: 0.0
  weights:
    mim: 1.0
    mrm: 1.0
    ric: 0.1
    ord: 1.0
xe:
  epochs: 7
  batch_size: 64
  lr: 0.001
  warmup: 0.05
  weight_decay: 0.1
  clip: 1.0
  label_smoothing: 0.1
  decay: null
  patience: null
  accumulate: 1
  min_epochs: 0
  min_gain: 0.0
  weights:
    mim: 0.0
    mrm: 0.0
    ric: 0.0
    ord: 0.0
    lap: 0.0
    con: 0.0
    gate_entropy: 0.0
    gate_l2: 0.0
    aux: 1.0
    steered: 0.25
  losses: {}
  scheduled_sampling: 0.0
  new_words_lr: null
  monitor: CIDEr
scst:
  epochs: 3
  batch_size: 64
  lr: 0.00015
  warmup: 0.05
  weight_decay: 0.0
  clip: 1.0
  label_smoothing: 0.0
  decay: null
  patience: null
  accumulate: 1
  min_epochs: 0
  min_gain: 0.0
  weights:
    mim: 0.0
    mrm: 0.0
    ric: 0.0
    ord: 0.0
    lap: 0.0
    con: 0.0
    gate_entropy: 0.0
    gate_l2: 0.0
    aux: 1.0
    steered: 0.05
    rl: 1.0
    xe: 0.0
  losses: {}
  samples: 5
  temperature: 0.5
  baseline: mean
  reward:
    cider: 1.0
    bleu: 0.0
    spice: 0.0
    invented: 0.5
    unsupported: 0.25
    repeats: 0.5
  reward_revisions: false
runtime:
  precision: auto
  workers: null
  compile: false
  checkpoint_seconds: 600.0
  tensorboard: false
steering:
  captions: 2
  edits: 0.4
  text: []
  texts: 1
  min_count: 50
sentences:
  epochs: 0
  batch_size: 160
  lr: 0.001
  warmup: 0.05
  weight_decay: 0.0
  clip: 1.0
  label_smoothing: 0.1
  decay: null
  patience: null
  accumulate: 1
  min_epochs: 0
  min_gain: 0.0
  text: []

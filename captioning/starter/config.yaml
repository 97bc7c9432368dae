task: captioning
seed: 0
data: []
regions:
  detector: facebook/detr-resnet-50
  size: 320
  square: true
  min_score: 0.3
  max_overlap: 0.6
  max_boxes: 10
  backbone: google/siglip-base-patch16-224
  grid: 3
graph:
  labeller: null
text:
  min_count: 4
  max_words: 20
model:
  width: 256
  heads: 4
  feedforward: 1024
  gcn_layers: 1
  bert_layers: 1
  decoder_layers: 2
  dropout: 0.15
  feature_dropout: 0.3
  cells: true
search:
  beam_size: 5
  length_penalty: 1.0
  max_words: 20
xe:
  epochs: 10
  batch_size: 32
  lr: 0.001
  warmup: 0.05
  weight_decay: 0.1
  clip: 1.0
  label_smoothing: 0.1

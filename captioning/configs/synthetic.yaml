# Synthetic scenes, in which the verb depends only on an edge's label. Needs no data and no download.
task: captioning
data:
  - synthetic: 4000
text: {min_count: 1}
model: {width: 64, feedforward: 128, decoder_layers: 1, dropout: 0.0, feature_dropout: 0.0}
search: {max_words: 8}
xe: {epochs: 5, lr: 0.003}

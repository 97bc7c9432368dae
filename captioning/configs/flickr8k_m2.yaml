# The Meshed-Memory Transformer. It takes two encoder layers to have something to mesh.
base: bases/flickr8k.yaml
model: {encoder: m2, decoder: m2, bert_layers: 2}

# The Meshed-Memory Transformer (Cornia et al., 2020), at its paper's size, with 40 memory slots.
base: bases/coco.yaml
model: {encoder: m2, decoder: m2, bert_layers: 3, decoder_layers: 3}

# The plain Transformer baseline.
base: bases/coco.yaml
model: {encoder: transformer, decoder: transformer}

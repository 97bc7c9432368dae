# The plain Transformer baseline.
base: bases/flickr8k.yaml
model: {encoder: transformer, decoder: transformer}

# The Up-Down baseline.
base: bases/flickr8k.yaml
model: {encoder: linear, decoder: updown, decoder_dropout: 0.3}
xe: {lr: 0.002}

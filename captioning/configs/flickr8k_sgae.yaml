# SGAE, whose dictionary learns from the training captions; add others with --sentences.text.
base: flickr8k_updown.yaml
model:
  encoder: sgae
  encoders: {sgae: {entries: 1000}}
sentences: {epochs: 3, lr: 0.004}

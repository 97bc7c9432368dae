# DistilGPT2 as the decoder, for one epoch. With --model.decoders.lm.lora 0 it stays frozen.
base: [bases/flickr8k.yaml, bases/lm.yaml]
model:
  decoders: {lm: {pretrained: distilbert/distilgpt2}}
xe: {epochs: 1, batch_size: 8, lr: 0.002}
scst: {epochs: 0}

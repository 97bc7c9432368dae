# SmolLM2 as the decoder. With --model.decoders.lm.lora 0 it stays frozen.
base: [bases/coco.yaml, bases/lm.yaml]
model:
  decoders: {lm: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: 16}}
xe: {epochs: 10, lr: 0.0005}
scst: {epochs: 3}

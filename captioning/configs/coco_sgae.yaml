# SGAE (Yang et al., 2019). Its paper has a dictionary of 10,000 x 1,000, and 40 epochs of sentences.
base: bases/coco_baseline.yaml
model: {encoder: sgae, decoder: updown}
sentences: {epochs: 40, lr: 0.0005, batch_size: 500}

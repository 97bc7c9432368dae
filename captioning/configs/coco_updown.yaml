# The Up-Down baseline.
base: bases/coco_baseline.yaml
model: {encoder: linear, decoder: updown}

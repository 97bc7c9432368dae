# The AoANet baseline. Its sizes and rate follow ruotianluo/ImageCaptioning.pytorch.
base: bases/coco_baseline.yaml
model: {encoder: aoa, decoder: aoa, width: 1024, hidden: 1024}
xe: {lr: 0.0002, label_smoothing: 0.2}

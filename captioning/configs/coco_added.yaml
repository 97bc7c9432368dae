# Ablation: both branches, added instead of mixed by DMA.
base: coco_visrelnet_lstm.yaml
model: {mix: add}

# Ablation: Region BERT alone.
base: coco_visrelnet_lstm.yaml
model: {encoder: implicit}

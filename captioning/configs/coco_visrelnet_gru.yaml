# VisRelNet with its GRU decoder.
base: coco_visrelnet_lstm.yaml
model: {decoder: gru}

# VisRelNet with its LSTM decoder.
base: coco_visrelnet_transformer.yaml
model: {decoder: lstm, decoder_dropout: 0.5}

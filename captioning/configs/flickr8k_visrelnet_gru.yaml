# VisRelNet with its GRU decoder.
base: flickr8k_visrelnet_lstm.yaml
model: {decoder: gru}

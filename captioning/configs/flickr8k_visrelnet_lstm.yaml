# VisRelNet with its LSTM decoder.
base: flickr8k_visrelnet_transformer.yaml
model: {decoder: lstm, decoder_dropout: 0.3}
xe: {lr: 0.002}

# Ablation: both branches, added instead of mixed by DMA.
base: flickr8k_visrelnet_lstm.yaml
model: {mix: add}

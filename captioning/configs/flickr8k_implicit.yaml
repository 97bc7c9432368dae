# Ablation: Region BERT alone.
base: flickr8k_visrelnet_lstm.yaml
model: {encoder: implicit}

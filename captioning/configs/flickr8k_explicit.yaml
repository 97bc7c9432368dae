# Ablation: the Gated GCN alone, which leaves nothing to pretrain.
base: flickr8k_visrelnet_lstm.yaml
model: {encoder: explicit}
pretrain: {epochs: 0}

# GCN-LSTM: an Up-Down decoder on each of a semantic and a spatial graph.
base: flickr8k_updown.yaml
model: {encoder: gcn_lstm, decoder: gcn_lstm}

# GCN-LSTM (Yao et al., 2018). Its paper has cells of 1000, attention of 512 and a share of 0.7.
base: bases/coco_baseline.yaml
model: {encoder: gcn_lstm, decoder: gcn_lstm}

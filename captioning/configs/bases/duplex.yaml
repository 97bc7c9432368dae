# DUPLEX, for any decoder. The paper gives no weights, so these are ours.
model:
  duplex: {enabled: true}
scst:
  weights: {aux: 1.0, xe: 0.05}

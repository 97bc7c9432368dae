# DUPLEX, for any decoder. Values marked D are from its paper, which gives no weights.
model:
  duplex: {enabled: true, context: draft}  # D, section 3.4
scst:
  reward_revisions: true  # D, as we read section 3.8
  baseline: greedy  # D
  weights: {aux: 1.0, xe: 0.05}

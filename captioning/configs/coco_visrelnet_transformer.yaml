# VisRelNet with its Transformer decoder. V marks the paper's values; the rest are ours.
base: [bases/coco.yaml, bases/visrelnet.yaml]
xe:
  weights: {mim: 0.1, mrm: 0.1, ric: 0.01, ord: 0.1}
scst:
  lr: 0.0001  # V
  decay: 0.8  # V decays exponentially, at a rate that it does not give
  weights:
    xe: 1.0  # V, eq. 30
    rl: 20.0
    lap: 0.0001
    con: 0.01
    gate_entropy: 0.001
    gate_l2: 0.00001

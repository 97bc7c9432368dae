# VisRelNet's pretraining and eq. 29. The paper gives no weights and no epochs, so all are ours.
pretrain: {epochs: 10}
xe:
  weights: {lap: 0.0001, con: 0.01, gate_entropy: 0.001, gate_l2: 0.00001}

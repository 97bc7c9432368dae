# Synthetic queues, in which a caption's last word decides its first. This model can only guess that
# word; docs/results.md attaches DUPLEX to it.
base: synthetic.yaml
data:
  - {synthetic: 4000, scenes: queues}
model: {encoder: explicit, decoder: updown}
search: {max_words: 10}
# Without scheduled sampling, a draft's last word would follow its own wrong first one, not the graph.
xe: {epochs: 10, lr: 0.01, scheduled_sampling: 0.8}

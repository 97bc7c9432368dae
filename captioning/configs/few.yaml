# For tens or hundreds of photos: tunes the starter captioner, and keeps every word of their captions.
base: ../starter  # its sizes, regions and search
init: starter
splits: {train: [train, val]}  # a handful of validation photos would pick an epoch by chance
text: {min_count: 1}
pretrain: {epochs: 0}
xe: {epochs: 15, batch_size: 8, lr: 0.0005}
scst: {epochs: 0}

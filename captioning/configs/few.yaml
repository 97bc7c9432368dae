# For tens or hundreds of photos: tunes the starter captioner, and keeps every word.
task: captioning
init: starter
splits: {train: [train, val]}  # a handful of validation photos would pick an epoch by chance
text: {min_count: 1}
xe: {epochs: 15, batch_size: 8}

# Flickr8k at a size that two CPU cores train in under an hour. Every value is ours.
# Run it from a folder that holds flickr8k/, or give --captions with --photos or --store.
task: captioning
data:
  - {captions: flickr8k/Flickr8k.token.txt, photos: flickr8k/images, store: stores/flickr8k}
text: {min_count: 4}
model: {dropout: 0.15, feature_dropout: 0.3}
xe: {epochs: 10, lr: 0.001, weight_decay: 0.1}
scst: {epochs: 3, lr: 0.0002, temperature: 0.6}

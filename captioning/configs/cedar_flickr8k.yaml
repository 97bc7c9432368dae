# CEDAR, image-text retrieval, at a size that one CPU core trains in minutes. Every value is ours.
# Run it from a folder that holds flickr8k/, or give --captions with --photos or --store.
task: retrieval
data:
  - {captions: flickr8k/Flickr8k.token.txt, photos: flickr8k/images, store: stores/flickr8k}
text: {min_count: 2, max_words: 24}
rank: {weight_decay: 0.1}

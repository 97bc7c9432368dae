# The starter captioner. Run it from a folder that holds flickr8k/ and coco/.
task: captioning
data:
  - {captions: flickr8k/Flickr8k.token.txt, photos: flickr8k/images, store: stores/flickr8k}
  - {captions: coco/captions_train.json, photos: coco/images, store: stores/coco, split: train}
text: {min_count: 4}
model: {dropout: 0.15, feature_dropout: 0.3}
xe: {lr: 0.001, weight_decay: 0.1}

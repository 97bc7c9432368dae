# The starter captioner's data and model; its card has the commands that trained it.
# Run it from a folder that holds flickr8k/, entities/, coco/ and coco_more/.
task: captioning
data:
  - {captions: flickr8k/Flickr8k.token.txt, photos: flickr8k/images, store: stores/flickr8k, entities: entities}
  - &coco {captions: coco/captions_train.json, photos: coco/images, store: stores/coco, split: train}
  - &more {captions: coco_more/captions_train.json, photos: coco_more/images, store: stores/coco_more, split: train}
  - *coco  # twice, for breadth: Flickr8k is mostly people and dogs
  - *more
  - {captions: coco_more/captions_val.json, photos: coco_more/images, store: stores/coco_more, split: val}
text: {min_count: 4}
model: {dropout: 0.15, feature_dropout: 0.3, grounding: true, steering: true}
xe: {epochs: 8, lr: 0.001, weight_decay: 0.1}
scst: {epochs: 4, lr: 0.0001, temperature: 0.5}

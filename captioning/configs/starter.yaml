# The starter captioner's data and model; its card has the commands that trained it.
# Run it from a folder that holds the data sets. `relgraph extract` makes their stores.
task: captioning
data:
  - {captions: flickr8k/Flickr8k.token.txt, store: stores/flickr8k, entities: entities}
  - {captions: coco/captions_train.json, store: stores/coco, split: train}
  - {captions: coco_more/captions_train.json, store: stores/coco_more, split: train}
  - {captions: coco_large/captions_train.json, boxes: coco_large/instances_train.json, store: stores/coco_large, split: train}
  - {captions: coco_large/captions_val.json, boxes: coco_large/instances_val.json, store: stores/coco_large, split: val}
text: {min_count: 4}
model: {dropout: 0.1, feature_dropout: 0.2, grounding: true, steering: true}
steering: {captions: 1, texts: 1}
xe: {epochs: 7, batch_size: 64, lr: 0.001, weight_decay: 0.1, weights: {steered: 0.25}}
scst:
  epochs: 4
  batch_size: 64
  lr: 0.00015
  temperature: 0.5
  reward: {invented: 0.5, unsupported: 0.25, repeats: 0.5}
  weights: {steered: 0.05}

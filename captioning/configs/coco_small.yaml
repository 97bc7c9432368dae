# A small VisRelNet for a CPU, on any folder with images/ and COCO's captions_train.json,
# captions_val.json and captions_test.json. Run it from that folder. Every value is ours.
task: captioning
data:
  - {captions: captions_train.json, photos: images, store: store, split: train}
  - {captions: captions_val.json, photos: images, store: store, split: val}
  - {captions: captions_test.json, photos: images, store: store, split: test}
model: {width: 128, feedforward: 512, dropout: 0.1, feature_dropout: 0.2}
xe: {epochs: 6, batch_size: 64, lr: 0.002, weight_decay: 0.1}

# VisRelNet on regions from COCO's own photos. Under torchrun, every GPU extracts a share of them.
base: coco_visrelnet_transformer.yaml
data:
  - {captions: coco/dataset_coco.json, photos: coco, store: stores/coco_photos}

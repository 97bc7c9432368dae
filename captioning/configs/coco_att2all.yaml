# The Att2all baseline.
base: coco_updown.yaml
model: {decoder: att2all}

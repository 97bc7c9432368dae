# DUPLEX on Att2all.
base: [coco_att2all.yaml, bases/duplex.yaml]

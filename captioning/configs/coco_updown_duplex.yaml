# DUPLEX on Up-Down.
base: [coco_updown.yaml, bases/duplex.yaml]

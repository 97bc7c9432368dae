# DUPLEX on AoANet.
base: [coco_aoanet.yaml, bases/duplex.yaml]

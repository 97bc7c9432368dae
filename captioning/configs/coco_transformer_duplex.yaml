# DUPLEX on the plain Transformer.
base: [coco_transformer.yaml, bases/duplex.yaml]

# DUPLEX on the plain Transformer.
base: [flickr8k_transformer.yaml, bases/duplex.yaml]

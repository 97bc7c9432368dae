# VisRelNet with its Transformer decoder.
base: [bases/flickr8k.yaml, bases/visrelnet.yaml]

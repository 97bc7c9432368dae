# DUPLEX on AoANet.
base: [flickr8k_aoanet.yaml, bases/duplex.yaml]

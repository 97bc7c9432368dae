# DUPLEX on Att2all.
base: [flickr8k_att2all.yaml, bases/duplex.yaml]

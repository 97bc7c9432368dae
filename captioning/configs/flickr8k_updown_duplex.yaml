# DUPLEX on Up-Down.
base: [flickr8k_updown.yaml, bases/duplex.yaml]

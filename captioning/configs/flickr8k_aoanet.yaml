# The AoANet baseline.
base: flickr8k_updown.yaml
model: {encoder: aoa, decoder: aoa}
